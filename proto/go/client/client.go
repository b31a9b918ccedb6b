// Package client connects to an offramp service with TLS, a ServiceAccount token and a retry policy.
package client

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"
)

// Every offramp call is safe to repeat. The throttling is the retry budget.
const serviceConfig = `{
  "loadBalancingConfig": [{"round_robin": {}}],
  "methodConfig": [{"name": [{}], "retryPolicy": {
    "maxAttempts": 5, "initialBackoff": "0.1s", "maxBackoff": "2s", "backoffMultiplier": 2,
    "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED", "ABORTED"]
  }}],
  "retryThrottling": {"maxTokens": 20, "tokenRatio": 0.2}
}`

// New connects to https://HOST:PORT on first use. tokenFile holds a token for the audience "offramp".
func New(url, caFile, tokenFile string, options ...grpc.DialOption) (*grpc.ClientConn, error) {
	tls, err := credentials.NewClientTLSFromFile(caFile, "")
	if err != nil {
		return nil, fmt.Errorf("reading the CA file: %w", err)
	}
	defaults := []grpc.DialOption{
		grpc.WithTransportCredentials(tls),
		grpc.WithPerRPCCredentials(token(tokenFile)),
		grpc.WithDefaultServiceConfig(serviceConfig),
		// Without pings, a replica whose Node died keeps getting calls until TCP gives up.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 10 * time.Second}),
	}
	return grpc.NewClient("dns:///"+strings.TrimPrefix(url, "https://"), append(defaults, options...)...)
}

// token is a file, read for each call because the kubelet rotates a projected token.
type token string

func (file token) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	content, err := os.ReadFile(string(file))
	if err != nil {
		return nil, err
	}
	return map[string]string{"authorization": "Bearer " + strings.TrimSpace(string(content))}, nil
}

func (token) RequireTransportSecurity() bool { return true }
