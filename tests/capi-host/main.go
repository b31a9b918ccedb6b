// Command capi-host runs one part of Cluster API for the lab, with the release's default settings.
//
// This file and lag.go are the same for every version of Cluster API. Each version adds its own `parts`, `kinds`
// and `managerOptions`.
package main

import (
	"context"
	"flag"
	"fmt"
	"net/http"
	"os"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/cluster-api/feature"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
)

// The audit log tells Cluster API's requests from offramp's by this name.
const userAgent = "capi-host"

var (
	partName       = flag.String("part", "core", "the part of Cluster API to run")
	lagFile        = flag.String("lag-file", "", "while this file exists, no change to a Machine reaches the cache")
	webhookPort    = flag.Int("webhook-port", 0, "the loopback port for the part's webhooks, if it has any")
	webhookCertDir = flag.String("webhook-cert-dir", "", "the folder with server.crt and server.key")
)

// A part adds its reconcilers or webhooks to a manager. Each runs as a process of its own, so that a test can stop
// the reconcilers while the webhooks, which fail closed, go on.
type part func(context.Context, ctrl.Manager) error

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
	addPart, known := parts[*partName]
	if !known {
		return fmt.Errorf("this version has no part %q", *partName)
	}
	manager, err := newManager()
	if err != nil {
		return err
	}
	if err := addPart(ctx, manager); err != nil {
		return err
	}
	return manager.Start(ctx)
}

func newManager() (ctrl.Manager, error) {
	scheme := runtime.NewScheme()
	builder := runtime.NewSchemeBuilder(clientgoscheme.AddToScheme, apiextensionsv1.AddToScheme)
	builder.Register(kinds...)
	if err := builder.AddToScheme(scheme); err != nil {
		return nil, err
	}
	rest, err := ctrl.GetConfig()
	if err != nil {
		return nil, err
	}
	rest.QPS, rest.Burst, rest.UserAgent = 100, 200, userAgent
	rest.Wrap(func(next http.RoundTripper) http.RoundTripper { return laggingTransport{next, *lagFile} })
	options := managerOptions(scheme)
	options.Scheme = scheme
	options.Metrics = metricsserver.Options{BindAddress: "0"}
	options.Controller = config.Controller{UsePriorityQueue: ptr.To(feature.Gates.Enabled(feature.PriorityQueue))}
	// It listens only once a webhook is added.
	options.WebhookServer = webhook.NewServer(webhook.Options{
		Host: "127.0.0.1", Port: *webhookPort, CertDir: *webhookCertDir, CertName: "server.crt", KeyName: "server.key",
	})
	return ctrl.NewManager(rest, options)
}

func workers(count int) controller.Options {
	return controller.Options{MaxConcurrentReconciles: count}
}

type reconcilerWithWorkers struct {
	reconciler interface {
		SetupWithManager(context.Context, ctrl.Manager, controller.Options) error
	}
	workers int
}

func addReconcilers(ctx context.Context, manager ctrl.Manager, entries []reconcilerWithWorkers) error {
	for _, entry := range entries {
		if err := entry.reconciler.SetupWithManager(ctx, manager, workers(entry.workers)); err != nil {
			return fmt.Errorf("%T: %w", entry.reconciler, err)
		}
	}
	return nil
}

func addWebhooks(manager ctrl.Manager, hooks ...interface{ SetupWebhookWithManager(ctrl.Manager) error }) error {
	for _, hook := range hooks {
		if err := hook.SetupWebhookWithManager(manager); err != nil {
			return fmt.Errorf("%T: %w", hook, err)
		}
	}
	return nil
}
