//! Accounts as they really are: behind a proxy, signed in with `aws login`, crowded, or outside the usual zones.

use std::fs;

use offramp_tests::aws::{Kind, tags};
use offramp_tests::process;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{Account, assert_judged};

const AUDIT: &str = "--region eu-west-1";

#[tokio::test]
async fn the_proxy_settings_are_followed() {
    let account = Account::new(80).await;
    account.cluster("old", |_| {});
    // The simulator answers a proxy's request as any other. Nothing listens at the endpoint itself.
    let mut proxied = account.aws.leaks(AUDIT);
    proxied
        .env("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
        .env("HTTP_PROXY", &account.aws.url);
    process::run(proxied).await.exits(3);

    let mut exempt = account.aws.leaks(AUDIT);
    exempt
        .env("HTTP_PROXY", "http://127.0.0.1:1")
        .env("NO_PROXY", "127.0.0.1");
    process::run(exempt).await.exits(3);

    let proxy = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut tunnelled = account.aws.leaks(AUDIT);
    tunnelled.env("AWS_ENDPOINT_URL", "https://127.0.0.1:1");
    tunnelled.env(
        "HTTPS_PROXY",
        format!("http://{}", proxy.local_addr().unwrap()),
    );
    let _running = process::Process::start(tunnelled, account.folder.path().join("log"));
    let (connection, _) = tokio::time::timeout(offramp_tests::seconds(60), proxy.accept())
        .await
        .unwrap()
        .unwrap();
    let request = BufReader::new(connection)
        .lines()
        .next_line()
        .await
        .unwrap()
        .unwrap();
    assert_eq!(request, "CONNECT 127.0.0.1:1 HTTP/1.1");
}

#[tokio::test]
async fn a_proxy_that_is_no_url_is_named_and_not_bypassed() {
    let account = Account::new(89).await;
    for value in [
        "http://me:secret@127.0.0.1 1",
        "htp://me:secret@127.0.0.1:1",
    ] {
        let mut command = account.aws.leaks(AUDIT);
        command.env("HTTP_PROXY", value);
        let output = process::run(command)
            .await
            .says("HTTP_PROXY is not the URL of a proxy");
        assert!(!output.stdout.contains("secret") && !output.stderr.contains("secret"));
    }
}

#[tokio::test]
async fn a_bundle_with_no_certificate_is_named() {
    let account = Account::new(81).await;
    let bundle = account.folder.path().join("bundle.pem");
    fs::write(&bundle, "nothing").unwrap();
    let mut command = account.aws.leaks(AUDIT);
    command.env("AWS_CA_BUNDLE", bundle);
    process::run(command)
        .await
        .says("AWS_CA_BUNDLE")
        .says("no certificate");
}

#[tokio::test]
async fn a_profile_from_aws_login_works() {
    let account = Account::new(82).await;
    let folder = account.folder.path();
    fs::write(
        folder.join("config"),
        "[default]\nregion = eu-west-1\nlogin_session = arn:aws:iam::111111111111:user/operator\n",
    )
    .unwrap();
    let token = json!({
        "accessToken": {
            "accessKeyId": "signed-in", "secretAccessKey": "s", "sessionToken": "t", "accountId": "111111111111",
            "expiresAt": "2099-01-01T00:00:00Z",
        },
        "refreshToken": "r", "clientId": "c", "dpopKey": "k",
    });
    // The AWS CLI names the file by the SHA-256 of the session.
    let cached =
        folder.join("f52839485c1ada99c7a7654b51db0ba7789a1aba69b95b030ceb58c873bdb827.json");
    fs::write(cached, token.to_string()).unwrap();
    let mut command = account.aws.leaks("");
    command
        .env_remove("AWS_ACCESS_KEY_ID")
        .env_remove("AWS_SECRET_ACCESS_KEY");
    command
        .env("AWS_CONFIG_FILE", folder.join("config"))
        .env("AWS_LOGIN_CACHE_DIRECTORY", folder);
    process::run(command).await.exits(0);
    assert_eq!(
        Vec::from_iter(account.aws.state().actions.keys()),
        ["signed-in"]
    );
}

#[tokio::test]
async fn the_tags_of_a_neighbours_target_groups_are_read_once_in_a_call() {
    let account = Account::new(83).await;
    let (network, _) = account.users_vpc("", |vpc| {
        for _ in 0..400 {
            vpc.add(
                Kind::TargetGroup,
                tags("elbv2.k8s.aws/cluster=neighbour"),
                |_| {},
            );
        }
        vpc.instance(vpc.network.karpenter_tags())
    });
    account
        .delete(&network, "--terminate-instances")
        .await
        .exits(0);
    let calls = account.aws.state().calls.clone();
    assert!(calls["ec2:DescribeSubnets"] >= 3, "{calls:?}");
    // There are 20 batches. A few may be throttled, and sent again.
    assert!(calls["elasticloadbalancing:DescribeTags"] < 40, "{calls:?}");
}

#[tokio::test]
async fn a_local_zones_address_is_released() {
    let account = Account::new(84).await;
    let (network, ()) = account.cluster("prod", |vpc| {
        let address = vpc.made.last().unwrap().clone();
        assert_eq!(vpc.edit(&address).kind, Kind::Address);
        vpc.edit(&address).label = "eu-west-1-dub-1".into();
    });
    account
        .teardown(&format!("{} --yes --timeout 20s", network.flags()))
        .await
        .exits(0);
    assert!(account.live().is_empty());
}

#[tokio::test]
async fn a_task_of_ecs_is_named_in_every_partition() {
    let account = Account::new(85).await;
    let (network, tasks) = account.cluster("prod", |vpc| {
        ["aws", "aws-us-gov", "aws-cn"].map(|partition| {
            vpc.service_interface(&format!("arn:{partition}:ecs:r:1:attachment/a"))
        })
    });
    let plan = account.plan(&network, "").await;
    for task in tasks {
        assert_judged(&plan, &task, "FOREIGN", "ECS");
    }
}
