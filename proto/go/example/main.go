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

	"google.golang.org/protobuf/types/known/timestamppb"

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
	// A stream also ends when its replica stops. The checkpoint lets any other go on.
	for range 10 {
		request.CallerTime = timestamppb.Now()
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		for progress, err := range client.StreamDrain(ctx, drain, request) {
			if err != nil {
				log.Fatal(err)
			}
			if progress.GetStage() == drainv1.DrainStage_DRAIN_STAGE_DRAINED {
				fmt.Println(progress.GetNode(), "is drained")
				os.Exit(0)
			}
			for _, blocker := range progress.GetBlockers() {
				fmt.Printf("%s: %q\n", blocker.GetReason(), blocker.GetMessage())
			}
			request.Checkpoint = progress.GetCheckpoint()
		}
		cancel()
	}
	log.Fatal("still blocked")
}
