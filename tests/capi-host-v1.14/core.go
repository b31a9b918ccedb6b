package main

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	clusterv1beta1 "sigs.k8s.io/cluster-api/api/core/v1beta1"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	"sigs.k8s.io/cluster-api/core/reconcilers/cluster"
	"sigs.k8s.io/cluster-api/core/reconcilers/machine"
	"sigs.k8s.io/cluster-api/core/reconcilers/machinedeployment"
	"sigs.k8s.io/cluster-api/core/reconcilers/machinehealthcheck"
	"sigs.k8s.io/cluster-api/core/reconcilers/machinepool"
	"sigs.k8s.io/cluster-api/core/reconcilers/machineset"
	"sigs.k8s.io/cluster-api/core/setup"
	"sigs.k8s.io/cluster-api/core/webhooks/admission"
	"sigs.k8s.io/cluster-api/util/index"
	ctrl "sigs.k8s.io/controller-runtime"
)

var parts = map[string]part{"core": addCore, "webhooks": addCoreWebhooks}

// The webhooks of this version do not start without the kinds that they can convert from.
var kinds = runtime.NewSchemeBuilder(clusterv1.AddToScheme, clusterv1beta1.AddToScheme)

func managerOptions(scheme *runtime.Scheme) ctrl.Options {
	return ctrl.Options{
		Cache:  setup.ManagerCacheOptions(scheme, userAgent, "", 10*time.Minute),
		Client: setup.ManagerClientOptions(),
	}
}

func addCore(ctx context.Context, manager ctrl.Manager) error {
	if err := index.AddDefaultIndexes(ctx, manager); err != nil {
		return err
	}
	cached, live := manager.GetClient(), manager.GetAPIReader()
	clientOptions := setup.ClusterCacheClientOptions(userAgent, 20, 30)
	clientOptions.UserAgent = userAgent
	workloads, err := clustercache.SetupWithManager(ctx, manager, clustercache.Options{
		SecretClient: cached,
		Cache:        setup.ClusterCacheCacheOptions(),
		Client:       clientOptions,
	}, workers(100))
	if err != nil {
		return err
	}
	return addReconcilers(ctx, manager, []reconcilerWithWorkers{
		{&cluster.Reconciler{Client: cached, APIReader: live, ClusterCache: workloads, RemoteConnectionGracePeriod: 50 * time.Second}, 50},
		{&machine.Reconciler{Client: cached, APIReader: live, ClusterCache: workloads, RemoteConditionsGracePeriod: 5 * time.Minute}, 100},
		{&machineset.Reconciler{Client: cached, APIReader: live, ClusterCache: workloads}, 50},
		{&machinedeployment.Reconciler{Client: cached, APIReader: live}, 50},
		{&machinepool.Reconciler{Client: cached, APIReader: live, ClusterCache: workloads}, 10},
		{&machinehealthcheck.Reconciler{Client: cached, ClusterCache: workloads}, 10},
	})
}

func addCoreWebhooks(_ context.Context, manager ctrl.Manager) error {
	return addWebhooks(manager,
		&admission.Cluster{Client: manager.GetClient()},
		&admission.Machine{},
		&admission.MachineSet{},
		&admission.MachineDeployment{},
		&admission.MachineDrainRule{},
		&admission.MachineHealthCheck{},
	)
}
