package client

import (
	"context"
	"io"
	"iter"

	drainv1 "offramp.dev/api/offramp/drain/v1"
)

// StreamDrain yields the messages of one call, and then its error if it failed. Unless the Node is drained by
// then, call again with the last checkpoint.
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
		if err != io.EOF {
			yield(nil, err)
		}
	}
}
