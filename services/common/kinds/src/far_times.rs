//! Brings the times in an API server's answers within the range that can be decoded.
//!
//! Kubernetes stores any time that a client sets, such as `9999-12-31T23:59:59Z` in `managedFields` or a condition, and
//! a huge grace period gives a `deletionTimestamp` with a five-digit year. jiff's range ends on 9999-12-30. One such
//! time would fail the whole list or watch that its object is in, so it is replaced before anything is decoded.

use std::sync::LazyLock;

use http::{Response, header::CONTENT_TYPE};
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use hyper::body::Bytes;
use kube::client::Body;
use regex::bytes::Regex;

const LATEST: &[u8] = br#""9999-12-30T00:00:00Z""#;

/// A whole JSON string that holds such a time, in the one form in which the API server writes times.
#[expect(clippy::expect_used, reason = "the pattern is a constant")]
static FAR_TIME: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?-u)"(9999-12-3\d|\d{5,}-\d\d-\d\d|-\d+-\d\d-\d\d)T[\d:.]+Z""#)
        .expect("a valid pattern")
});

pub(crate) fn clamp(response: Response<Body>) -> Response<UnsyncBoxBody<Bytes, kube::Error>> {
    let content_type = response.headers().get(CONTENT_TYPE);
    if !content_type.is_some_and(|it| it.as_bytes().starts_with(b"application/json")) {
        return response.map(BodyExt::boxed_unsync);
    }
    // A chunk can end inside a time. So what follows its last separator waits for the next chunk. Every answer, and
    // every event of a watch, ends with a separator.
    let mut unfinished = Vec::new();
    let mut clamp_chunk = move |chunk: Bytes| {
        unfinished.extend_from_slice(&chunk);
        let last_separator = unfinished.iter().rposition(|byte| b",}]\n".contains(byte));
        let rest = unfinished.split_off(last_separator.map_or(0, |at| at + 1));
        let whole = std::mem::replace(&mut unfinished, rest);
        Bytes::from(FAR_TIME.replace_all(&whole, LATEST).into_owned())
    };
    response.map(|body| {
        body.map_frame(move |frame| frame.map_data(&mut clamp_chunk))
            .boxed_unsync()
    })
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use http_body_util::StreamBody;
    use hyper::body::Frame;
    use k8s_openapi::api::core::v1::Pod;
    use kube::{Api, Client, ResourceExt};
    use serde_json::json;

    use crate::{client::with_limits, deletion_time};

    #[tokio::test]
    async fn a_far_time_decodes_wherever_the_chunks_end() {
        let quoting = r#"{"time":"9999-12-31T23:59:59Z"}"#;
        let cases = [
            ("2026-01-01T00:00:00Z", 2026),
            ("9999-12-31T23:59:59Z", 9999),
            ("11533-01-01T00:00:00Z", 9999),
        ];
        for (time, year) in cases {
            for chunk_size in [1, 7, 4096] {
                let pod = json!({"metadata": {
                    "annotations": {"quoting": quoting}, "deletionTimestamp": time, "managedFields": [{"time": time}],
                }});
                let server = tower::service_fn(move |_| {
                    let text = pod.to_string().into_bytes();
                    let frame =
                        |chunk: &[u8]| Ok::<_, Infallible>(Frame::data(chunk.to_vec().into()));
                    let frames: Vec<_> = text.chunks(chunk_size).map(frame).collect();
                    let response =
                        http::Response::builder().header("content-type", "application/json");
                    std::future::ready(
                        response.body(StreamBody::new(futures::stream::iter(frames))),
                    )
                });
                let pods =
                    Api::<Pod>::default_namespaced(with_limits(Client::new(server, "default")));
                let pod = pods.get("odd").await.unwrap();
                let deadline = deletion_time(&pod).unwrap().to_string();
                assert!(deadline.starts_with(&year.to_string()), "{deadline}");
                assert_eq!(pod.annotations()["quoting"], quoting);
            }
        }
    }
}
