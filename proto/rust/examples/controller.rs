//! A controller's use of offramp, cut to the bone: drain one Node, and report what holds it meanwhile.
//!
//!     controller https://offramp-drain.offramp-system.svc:7400 ca.crt token fleet/prod worker-1

use std::{error::Error, time::Duration};

use offramp::client::{Connection, DrainClient, Security, Token};
use offramp::drain::v1::{DrainRequest, DrainStage, DrainTarget};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [url, ca_file, token_file, cluster, node] = arguments.as_slice() else {
        return Err("usage: controller URL CA_FILE TOKEN_FILE NAMESPACE/CLUSTER NODE".into());
    };
    let security = Security {
        ca_file: Some(ca_file.into()),
        token: Some(Token::File(token_file.into())),
        ..Default::default()
    };
    let drain = DrainClient::new(Connection::with_security(url, security)?);

    let target = DrainTarget {
        cluster: Some(cluster.parse()?),
        node: node.clone(),
        ..Default::default()
    };
    let mut request = DrainRequest {
        target: Some(target),
        ..Default::default()
    };
    // Each turn is what one reconcile would do, with the checkpoint kept in its object's status.
    for _ in 0..60 {
        let answer = drain
            .drain(request.clone(), Duration::from_secs(10))
            .await?;
        if answer.stage() == DrainStage::Drained {
            println!("{node} is drained");
            return Ok(());
        }
        answer
            .blockers
            .iter()
            .for_each(|blocker| println!("{:?}: {:?}", blocker.reason(), blocker.message));
        request.checkpoint = answer.checkpoint;
    }
    Err("still blocked".into())
}
