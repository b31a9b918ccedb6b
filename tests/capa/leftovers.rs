//! What programs inside a cluster leave in AWS, and what a user has there. Each resource gets the tags, name and
//! description that the real program would give it.

use offramp_tests::aws::REGION;
use offramp_tests::moto::{Moto, elements, tag_parameters};
use serde_json::{Value, json};

use crate::cluster::Cluster;

impl Cluster<'_> {
    pub fn kubernetes_tag(&self) -> String {
        format!("kubernetes.io/cluster/{}=owned", self.kubernetes_name)
    }

    pub async fn add_group(&self, name: &str, tags: &str) -> String {
        add_group(self.moto, &self.vpc, name, tags).await
    }

    pub async fn add_interface(&self, description: &str, tags: &str, group: &str) -> String {
        let subnet = &self.private_subnets[0];
        let query = format!(
            "CreateNetworkInterface&SubnetId={subnet}&Description={description}&SecurityGroupId.1={group}"
        );
        self.moto.create(&query, "networkInterfaceId", tags).await
    }

    /// Returns its ARN. `more` is further parameters.
    pub async fn add_balancer(&self, name: &str, tags: &str, more: &str) -> String {
        let subnets = self.subnet_parameters("Subnets.member");
        let tags = tag_parameters("Tags.member", tags);
        let query = format!("CreateLoadBalancer&Name={name}&{subnets}&{tags}&{more}");
        elements(&self.moto.call("elbv2", &query).await, "LoadBalancerArn").remove(0)
    }

    fn subnet_parameters(&self, list: &str) -> String {
        let subnets = self.private_subnets.iter().zip(1..);
        let parameters: Vec<_> = subnets
            .map(|(id, number)| format!("{list}.{number}={id}"))
            .collect();
        parameters.join("&")
    }

    async fn admit_to_nodes(&self, source: &str) {
        let rule = "IpPermissions.1";
        let query = format!(
            "AuthorizeSecurityGroupIngress&GroupId={}&{rule}.IpProtocol=tcp&{rule}.FromPort=80&{rule}.ToPort=80\
             &{rule}.Groups.1.GroupId={source}",
            self.node_security_group
        );
        self.moto.call("ec2", &query).await;
    }

    /// The cloud provider's classic load balancer for a Service.
    pub async fn leave_service(&self) {
        let name = format!("svc-{}", self.name);
        let group = self
            .add_group(&format!("k8s-elb-{name}"), &self.kubernetes_tag())
            .await;
        let tags = format!(
            "{} kubernetes.io/service-name=shop/web",
            self.kubernetes_tag()
        );
        let listener = "Listeners.member.1";
        let query = format!(
            "CreateLoadBalancer&LoadBalancerName={name}&SecurityGroups.member.1={group}&{}&{}\
             &{listener}.Protocol=tcp&{listener}.LoadBalancerPort=80&{listener}.InstancePort=80",
            self.subnet_parameters("Subnets.member"),
            tag_parameters("Tags.member", &tags)
        );
        self.moto.call("elb", &query).await;
        self.admit_to_nodes(&group).await;
    }

    /// The load balancer controller's things for an Ingress.
    pub async fn leave_ingress(&self) {
        let name = format!("k8s-{}", self.name);
        let tags = format!("elbv2.k8s.aws/cluster={}", self.kubernetes_name);
        let group = self.add_group("k8s-traffic", &tags).await;
        let balancer = self
            .add_balancer(&name, &tags, &format!("SecurityGroups.member.1={group}"))
            .await;
        let query = format!(
            "CreateTargetGroup&Name={name}&Protocol=HTTP&Port=80&VpcId={}&{}",
            self.vpc,
            tag_parameters("Tags.member", &tags)
        );
        let targets = elements(&self.moto.call("elbv2", &query).await, "TargetGroupArn").remove(0);
        let action = "DefaultActions.member.1";
        let query = format!(
            "CreateListener&LoadBalancerArn={balancer}&Protocol=HTTP&Port=80&{action}.Type=forward&\
             {action}.TargetGroupArn={targets}"
        );
        self.moto.call("elbv2", &query).await;
        self.admit_to_nodes(&group).await;
    }

    /// As the VPC CNI leaves it by default: with no cluster's name.
    pub async fn leave_cni_interface(&self) -> String {
        let tags = "node.k8s.amazonaws.com/instance_id=i-0123456789abcdef0";
        self.add_interface(
            "aws-K8S-i-0123456789abcdef0",
            tags,
            &self.node_security_group,
        )
        .await
    }

    pub async fn leave_guardduty(&self) {
        let tags = "GuardDutyManaged=true";
        let group = self
            .add_group(&format!("GuardDutyManagedSecurityGroup-{}", self.vpc), tags)
            .await;
        let query = format!(
            "CreateVpcEndpoint&VpcId={}&VpcEndpointType=Interface&ServiceName=com.amazonaws.{REGION}.guardduty-data\
             &SecurityGroupId.1={group}&{}",
            self.vpc,
            self.subnet_parameters("SubnetId")
        );
        self.moto.create(&query, "vpcEndpointId", tags).await;
    }

    /// The load balancer controller's network load balancer, with a healthy target at `address`. Returns its ARN.
    pub async fn leave_balancer_for(&self, address: &str) -> String {
        let tags = format!("elbv2.k8s.aws/cluster={}", self.kubernetes_name);
        let balancer = self.add_balancer("serving", &tags, "Type=network").await;
        let query = format!(
            "CreateTargetGroup&Name=serving&Protocol=TCP&Port=80&TargetType=ip&VpcId={}&{}",
            self.vpc,
            tag_parameters("Tags.member", &tags)
        );
        let group = elements(&self.moto.call("elbv2", &query).await, "TargetGroupArn").remove(0);
        let action = "DefaultActions.member.1";
        for query in [
            format!("RegisterTargets&TargetGroupArn={group}&Targets.member.1.Id={address}"),
            format!(
                "CreateListener&LoadBalancerArn={balancer}&Protocol=TCP&Port=80\
                 &{action}.Type=forward&{action}.TargetGroupArn={group}"
            ),
        ] {
            self.moto.call("elbv2", &query).await;
        }
        balancer
    }

    pub async fn leave_typical_things(&self) {
        self.leave_service().await;
        self.leave_ingress().await;
        self.leave_cni_interface().await;
        self.leave_guardduty().await;
    }
}

pub async fn add_group(moto: &Moto, vpc: &str, name: &str, tags: &str) -> String {
    let query = format!("CreateSecurityGroup&VpcId={vpc}&GroupName={name}&GroupDescription={name}");
    moto.create(&query, "groupId", tags).await
}

/// A VPC with a private and a public subnet in each of two zones. Returns it as the provider's `spec.network`.
pub async fn users_network(moto: &Moto) -> Value {
    let vpc = moto
        .create("CreateVpc&CidrBlock=10.0.0.0/16", "vpcId", "")
        .await;
    let gateway = moto
        .create("CreateInternetGateway", "internetGatewayId", "")
        .await;
    let table = moto
        .create(&format!("CreateRouteTable&VpcId={vpc}"), "routeTableId", "")
        .await;
    let mut queries = vec![
        format!("AttachInternetGateway&InternetGatewayId={gateway}&VpcId={vpc}"),
        format!(
            "CreateRoute&RouteTableId={table}&DestinationCidrBlock=0.0.0.0/0&GatewayId={gateway}"
        ),
    ];
    let mut subnets = Vec::new();
    for (number, (zone, is_public)) in [("a", false), ("b", false), ("a", true), ("b", true)]
        .into_iter()
        .enumerate()
    {
        let query = format!(
            "CreateSubnet&VpcId={vpc}&CidrBlock=10.0.{number}.0/24&AvailabilityZone={REGION}{zone}"
        );
        let subnet = moto.create(&query, "subnetId", "").await;
        if is_public {
            queries.push(format!(
                "AssociateRouteTable&RouteTableId={table}&SubnetId={subnet}"
            ));
        }
        subnets.push(json!({"id": subnet}));
    }
    for query in queries {
        moto.call("ec2", &query).await;
    }
    json!({"vpc": {"id": vpc}, "subnets": subnets})
}
