//! moto, a third-party mock of AWS, with the rules of `tests/moto` added. Unlike the simulator in `crate::aws` it can
//! create resources, which the AWS provider needs.

use std::collections::BTreeSet;
use std::path::Path;

use k8s_openapi::ByteString;
use serde_json::{Value, json};

use crate::aws::REGION;
use crate::process::{self, Process};
use crate::tools;

/// The service, the query, and the element that holds an id.
const LISTINGS: [(&str, &str, &str); 13] = [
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
    (
        "ec2",
        "DescribeVpcEndpoints&Filter.1.Name=vpc-endpoint-state&Filter.1.Value.1=available",
        "vpcEndpointId",
    ),
    ("ec2", "DescribeVolumes", "volumeId"),
    ("elb", "DescribeLoadBalancers", "LoadBalancerName"),
    ("elbv2", "DescribeLoadBalancers", "LoadBalancerArn"),
    ("elbv2", "DescribeTargetGroups", "TargetGroupArn"),
];

pub struct Moto {
    pub url: String,
    server: Process,
}

/// Where every EKS cluster's API is said to be.
pub struct EksEndpoint<'a> {
    pub port: u16,
    pub certificate: &'a str,
}

impl Moto {
    pub async fn start(folder: &Path, eks: Option<EksEndpoint<'_>>) -> Self {
        let port = process::free_port();
        let mut command = process::command(tools::tool("python"));
        command
            .arg("-B")
            .arg(tools::repository().join("tests/moto/server.py"))
            .arg(port.to_string())
            .env("MOTO_EC2_LOAD_DEFAULT_AMIS", "false");
        if let Some(eks) = eks {
            let authority = json!(ByteString(eks.certificate.into()));
            command
                .env(
                    "LAB_EKS_ENDPOINT",
                    format!("https://127.0.0.1:{}", eks.port),
                )
                .env("LAB_EKS_AUTHORITY", authority.as_str().unwrap());
        }
        let mut server = Process::start(command, folder.join("moto.log"));
        server.listening(port).await;
        Self {
            url: format!("http://127.0.0.1:{port}"),
            server,
        }
    }

    async fn send(&self, service: &str, request: http::request::Builder, body: String) -> String {
        let signature = format!(
            "AWS4-HMAC-SHA256 Credential=test/20260101/{REGION}/{service}/aws4_request, SignedHeaders=host, Signature=0"
        );
        let request = request.header("authorization", signature);
        let mut config = kube::Config::new(self.url.parse().unwrap());
        config.default_retry = false;
        let client = kube::Client::try_from(config).unwrap();
        let answer = client.request_text(request.body(body.clone().into_bytes()).unwrap());
        answer
            .await
            .unwrap_or_else(|error| panic!("{body}: {error}"))
    }

    /// `query` is `Action&Name=value&...`.
    pub async fn call(&self, service: &str, query: &str) -> String {
        let (service, version) = match service {
            "ec2" => ("ec2", "2016-11-15"),
            "iam" => ("iam", "2010-05-08"),
            "elb" => ("elasticloadbalancing", "2012-06-01"),
            "elbv2" => ("elasticloadbalancing", "2015-12-01"),
            other => panic!("no service {other}"),
        };
        let request =
            http::Request::post("/").header("content-type", "application/x-www-form-urlencoded");
        self.send(
            service,
            request,
            format!("Version={version}&Action={query}"),
        )
        .await
    }

    pub async fn call_eks(&self, method: &str, path: &str, body: Value) -> String {
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", "application/json");
        self.send("eks", request, body.to_string()).await
    }

    /// Creates something in EC2, and returns the id in `id_element`. `tags` are `key=value`, separated by spaces.
    pub async fn create(&self, query: &str, id_element: &str, tags: &str) -> String {
        let id = elements(&self.call("ec2", query).await, id_element).remove(0);
        if !tags.is_empty() {
            let tags = tag_parameters("Tag", tags);
            self.call("ec2", &format!("CreateTags&ResourceId.1={id}&{tags}"))
                .await;
        }
        id
    }

    /// The id of everything that exists.
    pub async fn inventory(&self) -> BTreeSet<String> {
        let mut ids = BTreeSet::new();
        for (service, query, element) in LISTINGS {
            ids.extend(elements(&self.call(service, query).await, element));
        }
        ids
    }

    /// The calls with this access key that tried to change something, each as `action status`.
    pub fn changes_by(&self, key: &str) -> Vec<String> {
        let prefix = format!("CALL {key} ");
        let log = self.server.log();
        let calls = log.lines().filter_map(|line| line.strip_prefix(&prefix));
        let only_reads = |call: &str| {
            ["Describe", "Get", "GET"]
                .iter()
                .any(|it| call.starts_with(it))
        };
        calls
            .filter(|call| !only_reads(call))
            .map(str::to_owned)
            .collect()
    }

    pub fn log(&self) -> String {
        self.server.log()
    }
}

/// `list` is `Tag` for EC2, and `Tags.member` for load balancing.
pub fn tag_parameters(list: &str, tags: &str) -> String {
    let parameters = crate::aws::tags(tags).into_iter().zip(1..);
    let parameters = parameters.map(|((key, value), number)| {
        format!("{list}.{number}.Key={key}&{list}.{number}.Value={value}")
    });
    parameters.collect::<Vec<_>>().join("&")
}

/// The text of each element of that name, where it has any.
pub fn elements(xml: &str, name: &str) -> Vec<String> {
    let opening = format!("<{name}>");
    let texts = xml
        .split(&opening)
        .skip(1)
        .map(|rest| rest.split('<').next().unwrap());
    texts
        .filter(|text| !text.is_empty())
        .map(str::to_owned)
        .collect()
}
