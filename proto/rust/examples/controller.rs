//! A minimal client, as a controller would have it: drain one Node, and print its blockers meanwhile.
//!
//! ```text
//! controller https://offramp-drain.offramp-system.svc:7400 ca.crt token fleet/prod worker-1
//! ```

use std::error::Error;
use std::time::{Duration, UNIX_EPOCH};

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
    // A stream can end before the drain does, as when its replica stops. Any replica can resume from the checkpoint.
    for _ in 0..10 {
        request.caller_time = Some(now()?);
        let mut stream = drain
            .stream_drain(request.clone(), Duration::from_secs(60))
            .await?;
        while let Some(progress) = stream.next().await? {
            if progress.stage() == DrainStage::Drained {
                println!("{node} is drained");
                return Ok(());
            }
            for blocker in &progress.blockers {
                println!("{:?}: {:?}", blocker.reason(), blocker.message);
            }
            request.checkpoint = progress.checkpoint;
        }
    }
    Err("still blocked".into())
}

fn now() -> Result<offramp::Timestamp, Box<dyn Error>> {
    let since_epoch = UNIX_EPOCH.elapsed()?;
    Ok(offramp::Timestamp {
        seconds: since_epoch.as_secs().try_into()?,
        nanos: since_epoch.subsec_nanos().try_into()?,
    })
}
