# One image holds every program. From the repository's root: docker build -f deploy/Dockerfile -t offramp:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --workspace --exclude offramp-tests \
    && mkdir /programs \
    && find target/release -maxdepth 1 -type f -executable -exec cp {} /programs \;

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /programs/ /usr/local/bin/
USER 65532:65532
