package client

import (
	"context"
	"io"
	"iter"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	drainv1 "offramp.dev/api/offramp/drain/v1"
)

// A unary call shows progress only by ending.
const longestUnaryCall = 10 * time.Second

// StreamDrain yields the messages of one call, and then its error if it failed. Unless the Node is drained by
// then, call again with the last checkpoint.
//
// A service that has no StreamDrain gets one call of Drain, whose answer is the only message.
func StreamDrain(ctx context.Context, drain drainv1.DrainServiceClient, request *drainv1.DrainRequest) iter.Seq2[*drainv1.DrainResponse, error] {
	return func(yield func(*drainv1.DrainResponse, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		stream, err := drain.StreamDrain(ctx, &drainv1.StreamDrainRequest{Drain: request})
		for err == nil {
			var message *drainv1.StreamDrainResponse
			message, err = stream.Recv()
			if err == nil && !yield(message.GetProgress(), nil) {
				return
			}
		}
		if status.Code(err) == codes.Unimplemented {
			ctx, cancel := context.WithTimeout(ctx, longestUnaryCall)
			defer cancel()
			yield(drain.Drain(ctx, request))
		} else if err != io.EOF {
			yield(nil, err)
		}
	}
}
