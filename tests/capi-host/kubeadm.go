package main

import (
	"context"
	"time"

	"go.uber.org/zap"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	bootstrap "sigs.k8s.io/cluster-api/bootstrap/kubeadm/controllers"
	bootstrapwebhooks "sigs.k8s.io/cluster-api/bootstrap/kubeadm/webhooks"
	"sigs.k8s.io/cluster-api/controllers/clustercache"
	controlplane "sigs.k8s.io/cluster-api/controlplane/kubeadm/controllers"
	controlplanewebhooks "sigs.k8s.io/cluster-api/controlplane/kubeadm/webhooks"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// addKubeadm adds the kubeadm providers for control planes and for bootstrapping, with their webhooks.
func addKubeadm(ctx context.Context, manager ctrl.Manager) error {
	cached := manager.GetClient()
	workloads, err := clustercache.SetupWithManager(ctx, manager, clustercache.Options{
		SecretClient: cached,
		Client: clustercache.ClientOptions{
			QPS: 20, Burst: 30, UserAgent: userAgent,
			Cache: clustercache.ClientCacheOptions{DisableFor: []client.Object{
				&corev1.ConfigMap{}, &corev1.Secret{}, &appsv1.Deployment{}, &appsv1.DaemonSet{},
			}},
		},
	}, workers(100))
	if err != nil {
		return err
	}
	workloadsWithEtcd, err := startSimulatedEtcd(workloads)
	if err != nil {
		return err
	}
	err = addReconcilers(ctx, manager, []reconcilerWithWorkers{
		{&controlplane.KubeadmControlPlaneReconciler{
			Client: cached, APIReader: manager.GetAPIReader(), SecretCachingClient: cached, ClusterCache: workloadsWithEtcd,
			EtcdDialTimeout: 10 * time.Second, EtcdCallTimeout: 15 * time.Second, EtcdLogger: zap.NewNop(),
			RemoteConditionsGracePeriod: 5 * time.Minute,
		}, 10},
		{&bootstrap.KubeadmConfigReconciler{
			Client: cached, SecretCachingClient: cached, ClusterCache: workloads, TokenTTL: 15 * time.Minute,
		}, 10},
	})
	if err != nil {
		return err
	}
	return addWebhooks(manager, &controlplanewebhooks.KubeadmControlPlane{}, &bootstrapwebhooks.KubeadmConfig{})
}
