// Command capi-host runs Cluster API's own reconcilers for the lab, with the
// release's default settings and without webhooks or listeners.
package main

import (
	"context"
	"flag"
	"fmt"
	"net/http"
	"os"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/api/core/v1beta2/index"
	"sigs.k8s.io/cluster-api/controllers"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/cluster-api/feature"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
)

// The audit log tells Cluster API's requests from offramp's by this name.
const userAgent = "capi-host"

var lagFile = flag.String("lag-file", "", "while this file exists, no change to a Machine reaches the cache")

func main() {
	klog.InitFlags(nil)
	flag.Parse()
	ctrl.SetLogger(klog.Background())
	if err := run(ctrl.SetupSignalHandler()); err != nil {
		fmt.Fprintln(os.Stderr, "capi-host:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	manager, err := newManager()
	if err != nil {
		return err
	}
	if err := index.AddDefaultIndexes(ctx, manager); err != nil {
		return err
	}
	if err := addReconcilers(ctx, manager); err != nil {
		return err
	}
	return manager.Start(ctx)
}

func newManager() (ctrl.Manager, error) {
	scheme := runtime.NewScheme()
	builder := runtime.NewSchemeBuilder(clientgoscheme.AddToScheme, apiextensionsv1.AddToScheme, clusterv1.AddToScheme)
	if err := builder.AddToScheme(scheme); err != nil {
		return nil, err
	}
	rest, err := ctrl.GetConfig()
	if err != nil {
		return nil, err
	}
	rest.QPS, rest.Burst, rest.UserAgent = 100, 200, userAgent
	rest.Wrap(func(next http.RoundTripper) http.RoundTripper { return laggingTransport{next, *lagFile} })
	return ctrl.NewManager(rest, ctrl.Options{
		Scheme:     scheme,
		Metrics:    metricsserver.Options{BindAddress: "0"},
		Controller: config.Controller{UsePriorityQueue: ptr.To(feature.Gates.Enabled(feature.PriorityQueue))},
		Client: client.Options{Cache: &client.CacheOptions{
			DisableFor:   []client.Object{&corev1.ConfigMap{}, &corev1.Secret{}},
			Unstructured: true,
		}},
	})
}

func addReconcilers(ctx context.Context, manager ctrl.Manager) error {
	workers := func(count int) controller.Options {
		return controller.Options{MaxConcurrentReconciles: count}
	}
	cached, live := manager.GetClient(), manager.GetAPIReader()

	workloads, err := clustercache.SetupWithManager(ctx, manager, clustercache.Options{
		SecretClient: cached,
		Cache:        clustercache.CacheOptions{Indexes: []clustercache.CacheOptionsIndex{clustercache.NodeProviderIDIndex}},
		Client: clustercache.ClientOptions{
			QPS: 20, Burst: 30, UserAgent: userAgent,
			Cache: clustercache.ClientCacheOptions{DisableFor: []client.Object{
				&corev1.ConfigMap{}, &corev1.Secret{}, &corev1.Pod{}, &corev1.PersistentVolume{},
				&appsv1.DaemonSet{}, &storagev1.VolumeAttachment{},
			}},
		},
	}, workers(100))
	if err != nil {
		return err
	}

	type reconciler interface {
		SetupWithManager(context.Context, ctrl.Manager, controller.Options) error
	}
	for _, entry := range []struct {
		reconciler reconciler
		workers    int
	}{
		{&controllers.ClusterReconciler{Client: cached, APIReader: live, ClusterCache: workloads, RemoteConnectionGracePeriod: 50 * time.Second}, 50},
		{&controllers.MachineReconciler{Client: cached, APIReader: live, ClusterCache: workloads, RemoteConditionsGracePeriod: 5 * time.Minute}, 100},
		{&controllers.MachineSetReconciler{Client: cached, APIReader: live, ClusterCache: workloads}, 50},
		{&controllers.MachineDeploymentReconciler{Client: cached, APIReader: live}, 50},
		{&controllers.MachineHealthCheckReconciler{Client: cached, ClusterCache: workloads}, 10},
	} {
		if err := entry.reconciler.SetupWithManager(ctx, manager, workers(entry.workers)); err != nil {
			return fmt.Errorf("%T: %w", entry.reconciler, err)
		}
	}
	return nil
}
