//! Real Prometheus, scraping offramp's programs every second.

use std::{fs, path::Path};

use serde_json::{Value, json};

use crate::api::{http, items};
use crate::eventually;
use crate::process::{Process, command, free_port};
use crate::tools::tool;

pub struct Prometheus {
    port: u16,
    _process: Process,
}

impl Prometheus {
    pub async fn scraping(ports: &[u16], folder: &Path) -> Self {
        let targets: Vec<_> = ports
            .iter()
            .map(|port| format!("127.0.0.1:{port}"))
            .collect();
        let job = json!({"job_name": "offramp", "static_configs": [{"targets": targets}]});
        let config = json!({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]});
        fs::write(folder.join("prometheus.yml"), config.to_string()).unwrap();

        let port = free_port();
        let mut command = command(tool("prometheus"));
        command
            .current_dir(folder)
            .arg(format!("--web.listen-address=127.0.0.1:{port}"));
        let mut process = Process::start(command, folder.join("prometheus.log"));
        process.listening(port).await;
        eventually("Prometheus is ready", async || {
            http(port, "/-/ready", None).await
        })
        .await;
        Self {
            port,
            _process: process,
        }
    }

    /// The series that `query` gives now, less those that are not a number.
    pub async fn query(&self, query: &str) -> Vec<Value> {
        let encoded: String = form_urlencoded::byte_serialize(query.as_bytes()).collect();
        let answer = http(self.port, &format!("/api/v1/query?query={encoded}"), None).await;
        let answer = answer.unwrap_or_else(|| panic!("Prometheus refuses {query}"));
        let answer: Value = serde_json::from_str(&answer).unwrap();
        let series = items(&answer["data"]["result"]).iter();
        series
            .filter(|it| it["value"][1] != "NaN")
            .cloned()
            .collect()
    }
}
