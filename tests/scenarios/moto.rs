//! moto, as an independent check of the wire format. It enforces few dependencies, so the whole inventory is compared.

use std::collections::BTreeSet;

use offramp_tests::process::Process;
use offramp_tests::tools;

use crate::support::*;

struct Moto(u16);

impl Moto {
    /// `query` is `Action&Name=value&...`.
    async fn call(&self, service: &str, query: &str) -> String {
        let (service, version) = match service {
            "ec2" => ("ec2", "2016-11-15"),
            "elb" => ("elasticloadbalancing", "2012-06-01"),
            _ => ("elasticloadbalancing", "2015-12-01"),
        };
        let request = http::Request::post("/")
            .header("content-type", "application/x-www-form-urlencoded")
            .header("authorization", format!("AWS4-HMAC-SHA256 Credential=lab/20260101/eu-west-1/{service}/aws4_request, SignedHeaders=host, Signature=0"))
            .body(format!("Version={version}&Action={query}").into_bytes());
        let client = kube::Client::try_from(kube::Config::new(
            format!("http://127.0.0.1:{}", self.0).parse().unwrap(),
        ))
        .unwrap();
        client
            .request_text(request.unwrap())
            .await
            .unwrap_or_else(|error| panic!("{query}: {error}"))
    }

    async fn create(&self, query: &str, id_element: &str, tag: &str) -> String {
        let id = elements(&self.call("ec2", query).await, id_element).remove(0);
        if !tag.is_empty() {
            self.call(
                "ec2",
                &format!("CreateTags&ResourceId.1={id}&Tag.1.Key={tag}&Tag.1.Value=owned"),
            )
            .await;
        }
        id
    }

    async fn inventory(&self) -> BTreeSet<String> {
        let listings = [
            ("ec2", "DescribeVpcs", "vpcId"),
            ("ec2", "DescribeSubnets", "subnetId"),
            ("ec2", "DescribeSecurityGroups", "groupId"),
            ("ec2", "DescribeInternetGateways", "internetGatewayId"),
            ("ec2", "DescribeRouteTables", "routeTableId"),
            ("ec2", "DescribeAddresses", "allocationId"),
            ("ec2", "DescribeNetworkInterfaces", "networkInterfaceId"),
            (
                "ec2",
                "DescribeNatGateways&Filter.1.Name=state&Filter.1.Value.1=available",
                "natGatewayId",
            ),
            ("ec2", "DescribeVolumes", "volumeId"),
            ("elb", "DescribeLoadBalancers", "LoadBalancerName"),
            ("elbv2", "DescribeLoadBalancers", "LoadBalancerArn"),
            ("elbv2", "DescribeTargetGroups", "TargetGroupArn"),
        ];
        let mut ids = BTreeSet::new();
        for (service, query, element) in listings {
            ids.extend(elements(&self.call(service, query).await, element));
        }
        ids
    }

    /// Returns the VPC.
    async fn cluster(&self, name: &str) -> String {
        let (made, used) = (
            format!("sigs.k8s.io/cluster-api-provider-aws/cluster/{name}"),
            format!("kubernetes.io/cluster/{name}"),
        );
        let vpc = self
            .create("CreateVpc&CidrBlock=10.0.0.0/16", "vpcId", &made)
            .await;
        let subnet = self
            .create(
                &format!("CreateSubnet&VpcId={vpc}&CidrBlock=10.0.1.0/24"),
                "subnetId",
                &made,
            )
            .await;
        let gateway = self
            .create("CreateInternetGateway", "internetGatewayId", &made)
            .await;
        self.call(
            "ec2",
            &format!("AttachInternetGateway&InternetGatewayId={gateway}&VpcId={vpc}"),
        )
        .await;
        let table = self
            .create(
                &format!("CreateRouteTable&VpcId={vpc}"),
                "routeTableId",
                &made,
            )
            .await;
        self.call(
            "ec2",
            &format!("AssociateRouteTable&RouteTableId={table}&SubnetId={subnet}"),
        )
        .await;
        let address = self
            .create("AllocateAddress&Domain=vpc", "allocationId", &made)
            .await;
        self.create(
            &format!("CreateNatGateway&SubnetId={subnet}&AllocationId={address}"),
            "natGatewayId",
            &made,
        )
        .await;
        let group = async |group: &str, tag| {
            self.create(
                &format!("CreateSecurityGroup&VpcId={vpc}&GroupName={group}&GroupDescription=x"),
                "groupId",
                tag,
            )
            .await
        };
        let (nodes, balancing) = (group("nodes", &made).await, group("k8s-elb", &used).await);
        let rule = "IpPermissions.1.IpProtocol=tcp&IpPermissions.1.FromPort=80&IpPermissions.1.ToPort=80&IpPermissions.1.Groups.1.GroupId";
        self.call(
            "ec2",
            &format!("AuthorizeSecurityGroupIngress&GroupId={nodes}&{rule}={balancing}"),
        )
        .await;
        let leaked = format!(
            "CreateNetworkInterface&SubnetId={subnet}&Description=aws-K8S-i-0dead0000&SecurityGroupId.1={nodes}"
        );
        self.create(
            &leaked,
            "networkInterfaceId",
            "node.k8s.amazonaws.com/instance_id",
        )
        .await;

        let (tags, placed) = (
            format!("Tags.member.1.Key={used}&Tags.member.1.Value=owned"),
            format!("Subnets.member.1={subnet}&SecurityGroups.member.1={balancing}"),
        );
        let listener = "Listeners.member.1.Protocol=tcp&Listeners.member.1.LoadBalancerPort=80&Listeners.member.1.InstancePort=80";
        self.call(
            "elb",
            &format!(
                "CreateLoadBalancer&LoadBalancerName={name}-classic&{placed}&{listener}&{tags}"
            ),
        )
        .await;
        self.call(
            "elbv2",
            &format!("CreateLoadBalancer&Name={name}-nlb&Type=network&{placed}&{tags}"),
        )
        .await;
        self.call(
            "elbv2",
            &format!(
                "CreateTargetGroup&Name={name}-targets&Protocol=TCP&Port=80&VpcId={vpc}&{tags}"
            ),
        )
        .await;
        vpc
    }
}

fn elements(xml: &str, name: &str) -> Vec<String> {
    let values = xml
        .split(&format!("<{name}>"))
        .skip(1)
        .map(|rest| rest.split('<').next().unwrap().to_owned())
        .collect::<Vec<_>>();
    values
        .into_iter()
        .filter(|value| !value.is_empty())
        .collect()
}

#[tokio::test]
async fn one_cluster_goes_and_everything_else_stays() {
    let (folder, moto) = (tempfile::tempdir().unwrap(), Moto(process::free_port()));
    let mut server = process::command(tools::tool("moto_server"));
    server
        .args(["-H", "127.0.0.1", "-p", &moto.0.to_string()])
        .env("MOTO_EC2_LOAD_DEFAULT_AMIS", "false");
    let mut server = Process::start(server, folder.path().join("moto.log"));
    server.listening(moto.0).await;
    moto.cluster("dev-2").await;
    moto.create(
        "CreateVolume&AvailabilityZone=eu-west-1a&Size=8",
        "volumeId",
        "kubernetes.io/cluster/dev",
    )
    .await;
    let others = moto.inventory().await;
    let vpc = moto.cluster("dev").await;
    let before = moto.inventory().await;
    assert!(before.len() >= others.len() + 14);

    let teardown = |more: &str| {
        let mut command = process::command(tools::program("kubectl-offramp"));
        command
            .env("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{}", moto.0))
            .env("XDG_STATE_HOME", folder.path());
        command.args(
            format!(
                "teardown --vpc {vpc} --cluster-name dev --region eu-west-1 --poll-interval 500ms --timeout 100s {more}"
            )
            .split_whitespace(),
        );
        process::run(command)
    };
    teardown("").await.exits(0).says("8 GiB");
    assert_eq!(moto.inventory().await, before);
    teardown("--yes").await.exits(0);
    assert_eq!(moto.inventory().await, others);
}
