use std::{env, fs};

use kube::CustomResourceExt;
use offramp_kinds::records::{ClusterTeardown, MachineRemoval, NodeMaintenance};

#[test]
fn the_chart_holds_the_generated_crds() {
    let generated = [
        MachineRemoval::crd(),
        ClusterTeardown::crd(),
        NodeMaintenance::crd(),
    ];
    for crd in generated {
        let path = format!("../../../deploy/chart/crds/{}.yaml", crd.spec.names.plural);
        // Helm 3's `show crds` joins the files with no separator of its own.
        let text = format!(
            "---\n# Generated from the Rust type by `make generate`.\n{}",
            serde_saphyr::to_string(&crd).unwrap()
        );
        if env::var_os("OFFRAMP_GENERATE").is_some() {
            fs::write(&path, &text).unwrap();
        }
        assert!(
            fs::read_to_string(&path).is_ok_and(|found| found == text),
            "{path} is stale: run `make generate`"
        );
    }
}
