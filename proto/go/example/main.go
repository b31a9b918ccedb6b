// A controller's use of offramp, cut to the bone: drain one Node, and report what holds it meanwhile.
//
//	example https://offramp-drain.offramp-system.svc:7400 ca.crt token fleet/prod worker-1
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strings"
	"time"

	"offramp.dev/api/client"
	commonv1 "offramp.dev/api/offramp/common/v1"
	drainv1 "offramp.dev/api/offramp/drain/v1"
)

func main() {
	if len(os.Args) != 6 {
		log.Fatal("usage: example URL CA_FILE TOKEN_FILE NAMESPACE/CLUSTER NODE")
	}
	connection, err := client.New(os.Args[1], os.Args[2], os.Args[3])
	if err != nil {
		log.Fatal(err)
	}
	drain := drainv1.NewDrainServiceClient(connection)

	namespace, name, _ := strings.Cut(os.Args[4], "/")
	cluster := &commonv1.ClusterRef{Namespace: namespace, Name: name}
	request := &drainv1.DrainRequest{Target: &drainv1.DrainTarget{Cluster: cluster, Node: os.Args[5]}}
	// Each turn is what one reconcile would do, with the checkpoint kept in its object's status.
	for range 60 {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		answer, err := drain.Drain(ctx, request)
		cancel()
		if err != nil {
			log.Fatal(err)
		}
		if answer.GetStage() == drainv1.DrainStage_DRAIN_STAGE_DRAINED {
			fmt.Println(answer.GetNode(), "is drained")
			return
		}
		for _, blocker := range answer.GetBlockers() {
			fmt.Printf("%s: %q\n", blocker.GetReason(), blocker.GetMessage())
		}
		request.Checkpoint = answer.GetCheckpoint()
	}
	log.Fatal("still blocked")
}
