package main

import (
	"context"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/runtime"
	bootstrapv1 "sigs.k8s.io/cluster-api/api/bootstrap/kubeadm/v1beta2"
	controlplanev1 "sigs.k8s.io/cluster-api/api/controlplane/kubeadm/v1beta2"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/api/core/v1beta2/index"
	"sigs.k8s.io/cluster-api/controllers"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/cluster-api/webhooks"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

var parts = map[string]part{"core": addCore, "webhooks": addCoreWebhooks, "kubeadm": addKubeadm}

var kinds = runtime.NewSchemeBuilder(clusterv1.AddToScheme, bootstrapv1.AddToScheme, controlplanev1.AddToScheme)

func managerOptions(*runtime.Scheme) ctrl.Options {
	// As in the real manager.
	syncPeriod := 10 * time.Minute
	return ctrl.Options{
		Cache: cache.Options{SyncPeriod: &syncPeriod},
		Client: client.Options{Cache: &client.CacheOptions{
			DisableFor:   []client.Object{&corev1.ConfigMap{}, &corev1.Secret{}},
			Unstructured: true,
		}},
	}
}

func addCore(ctx context.Context, manager ctrl.Manager) error {
	if err := index.AddDefaultIndexes(ctx, manager); err != nil {
		return err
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
	return addReconcilers(ctx, manager, []reconcilerWithWorkers{
		{&controllers.ClusterReconciler{Client: cached, APIReader: live, ClusterCache: workloads, RemoteConnectionGracePeriod: 50 * time.Second}, 50},
		{&controllers.MachineReconciler{Client: cached, APIReader: live, ClusterCache: workloads, RemoteConditionsGracePeriod: 5 * time.Minute}, 100},
		{&controllers.MachineSetReconciler{Client: cached, APIReader: live, ClusterCache: workloads}, 50},
		{&controllers.MachineDeploymentReconciler{Client: cached, APIReader: live}, 50},
		{&controllers.MachinePoolReconciler{Client: cached, APIReader: live, ClusterCache: workloads}, 10},
		{&controllers.MachineHealthCheckReconciler{Client: cached, ClusterCache: workloads}, 10},
	})
}

func addCoreWebhooks(_ context.Context, manager ctrl.Manager) error {
	return addWebhooks(manager,
		&webhooks.Cluster{Client: manager.GetClient()},
		&webhooks.Machine{},
		&webhooks.MachineSet{},
		&webhooks.MachineDeployment{},
		&webhooks.MachineDrainRule{},
		&webhooks.MachineHealthCheck{},
	)
}
