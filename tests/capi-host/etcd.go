package main

// A simulated etcd for KubeadmControlPlane, which remediates no Machine unless it can list etcd's members.
//
// The members are the workload cluster's etcd pods. Removing one annotates its pod, so the audit log shows when that
// happened. The provider reaches etcd by forwarding a port of such a pod, which simulated kubelets cannot do. So it is
// pointed at a server here that forwards every port to the simulator.

import (
	"context"
	"hash/fnv"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/httpstream"
	"k8s.io/apimachinery/pkg/util/httpstream/spdy"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/portforward"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

const leftEtcd = "lab.test/left-etcd"

// withSimulatedEtcd is a cluster cache for one workload cluster, whose forwarded ports lead to the simulator.
type withSimulatedEtcd struct {
	clustercache.ClusterCache
	etcd         *simulatedEtcd
	forwarderURL string
}

func startSimulatedEtcd(workloads clustercache.ClusterCache) (clustercache.ClusterCache, error) {
	tls, err := credentials.NewServerTLSFromFile(
		filepath.Join(*webhookCertDir, "server.crt"), filepath.Join(*webhookCertDir, "server.key"))
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	etcd := &simulatedEtcd{}
	server := grpc.NewServer(grpc.Creds(tls))
	etcdserverpb.RegisterClusterServer(server, etcd)
	etcdserverpb.RegisterMaintenanceServer(server, etcd)
	go server.Serve(listener)
	forwarder := httptest.NewServer(forwardPortsTo(listener.Addr().String()))
	return withSimulatedEtcd{workloads, etcd, forwarder.URL}, nil
}

// GetRESTConfig is used by the provider only to forward ports.
func (cache withSimulatedEtcd) GetRESTConfig(ctx context.Context, cluster client.ObjectKey) (*rest.Config, error) {
	workload, err := cache.GetUncachedClient(ctx, cluster)
	if err != nil {
		return nil, err
	}
	cache.etcd.workload.Store(&workload)
	return &rest.Config{Host: cache.forwarderURL}, nil
}

// forwardPortsTo speaks only SPDY. The provider falls back on that once its WebSocket has been refused.
func forwardPortsTo(address string) http.HandlerFunc {
	return func(writer http.ResponseWriter, request *http.Request) {
		if _, err := httpstream.Handshake(request, writer, []string{portforward.PortForwardProtocolV1Name}); err != nil {
			return
		}
		onStream := func(stream httpstream.Stream, replied <-chan struct{}) error {
			if stream.Headers().Get(corev1.StreamType) != corev1.StreamTypeData {
				return nil
			}
			target, err := net.Dial("tcp", address)
			if err != nil {
				return err
			}
			go func() {
				defer target.Close()
				<-replied
				go io.Copy(stream, target)
				io.Copy(target, stream)
			}()
			return nil
		}
		if connection := spdy.NewResponseUpgrader().UpgradeResponse(writer, request, onStream); connection != nil {
			<-connection.CloseChan()
		}
	}
}

type simulatedEtcd struct {
	etcdserverpb.UnimplementedClusterServer
	etcdserverpb.UnimplementedMaintenanceServer
	workload atomic.Pointer[client.Client]
}

// memberPods lists the newest first.
func (etcd *simulatedEtcd) memberPods(ctx context.Context) ([]corev1.Pod, error) {
	var pods corev1.PodList
	workload := *etcd.workload.Load()
	if err := workload.List(ctx, &pods, client.MatchingLabels{"component": "etcd"}); err != nil {
		return nil, err
	}
	members := slices.DeleteFunc(pods.Items, func(pod corev1.Pod) bool { return pod.Annotations[leftEtcd] != "" })
	slices.SortFunc(members, func(a, b corev1.Pod) int { return b.CreationTimestamp.Compare(a.CreationTimestamp.Time) })
	return members, nil
}

func memberID(pod corev1.Pod) uint64 {
	hash := fnv.New64()
	hash.Write([]byte(pod.Name))
	return hash.Sum64()
}

func (etcd *simulatedEtcd) MemberList(ctx context.Context, _ *etcdserverpb.MemberListRequest) (*etcdserverpb.MemberListResponse, error) {
	pods, err := etcd.memberPods(ctx)
	answer := &etcdserverpb.MemberListResponse{}
	for _, pod := range pods {
		answer.Members = append(answer.Members, &etcdserverpb.Member{ID: memberID(pod), Name: pod.Spec.NodeName})
	}
	return answer, err
}

func (etcd *simulatedEtcd) MemberRemove(ctx context.Context, request *etcdserverpb.MemberRemoveRequest) (*etcdserverpb.MemberRemoveResponse, error) {
	pods, err := etcd.memberPods(ctx)
	for _, pod := range pods {
		if memberID(pod) == request.ID {
			patch := client.RawPatch(types.MergePatchType, []byte(`{"metadata": {"annotations": {"`+leftEtcd+`": "true"}}}`))
			err = (*etcd.workload.Load()).Patch(ctx, &pod, patch)
		}
	}
	return &etcdserverpb.MemberRemoveResponse{}, err
}

// Status always names the newest member as the leader.
func (etcd *simulatedEtcd) Status(ctx context.Context, _ *etcdserverpb.StatusRequest) (*etcdserverpb.StatusResponse, error) {
	pods, err := etcd.memberPods(ctx)
	answer := &etcdserverpb.StatusResponse{}
	if len(pods) > 0 {
		answer.Leader = memberID(pods[0])
	}
	return answer, err
}

// MoveLeader has nothing to do, because the next newest member leads once this one has left.
func (*simulatedEtcd) MoveLeader(context.Context, *etcdserverpb.MoveLeaderRequest) (*etcdserverpb.MoveLeaderResponse, error) {
	return &etcdserverpb.MoveLeaderResponse{}, nil
}

func (*simulatedEtcd) Alarm(context.Context, *etcdserverpb.AlarmRequest) (*etcdserverpb.AlarmResponse, error) {
	return &etcdserverpb.AlarmResponse{}, nil
}
