package main

import (
	"context"
	"io"
	"net/http"
	"os"
	"strings"
	"time"
)

// laggingTransport holds back the watch of Machines while a file exists, so
// that Cluster API's cache of them falls behind, as it does under load.
type laggingTransport struct {
	next http.RoundTripper
	file string
}

func (t laggingTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := t.next.RoundTrip(request)
	if err == nil && strings.HasSuffix(request.URL.Path, "/machines") && request.URL.Query().Get("watch") == "true" {
		response.Body = laggingBody{response.Body, request.Context(), t.file}
	}
	return response, err
}

type laggingBody struct {
	io.ReadCloser
	ctx  context.Context
	file string
}

func (b laggingBody) Read(buffer []byte) (int, error) {
	count, err := b.ReadCloser.Read(buffer)
	for b.ctx.Err() == nil {
		if _, missing := os.Stat(b.file); missing != nil {
			break
		}
		time.Sleep(50 * time.Millisecond)
	}
	return count, err
}
