FROM rust:1-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends libssl-dev pkg-config
WORKDIR /src
COPY . .
RUN OPENSSL_NO_VENDOR=1 cargo build --release --locked -p weir && strip target/release/weir

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates libssl3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system --uid 1883 --user-group weir \
    && install -d -o weir -g weir /var/lib/weir \
    && mkdir -p /etc/weir/conf.d
COPY --from=build /src/target/release/weir /usr/bin/weir
COPY packaging/weir.conf /etc/weir/weir.conf
USER weir
VOLUME /var/lib/weir
EXPOSE 1883
HEALTHCHECK CMD ["weir", "ctl", "status"]
CMD ["weir", "-c", "/etc/weir/weir.conf"]
