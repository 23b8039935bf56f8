# Any Debian 12 or later. tools/image builds this where no registry can be reached.
ARG BASE=debian:trixie-slim

FROM ${BASE} AS runtime
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates ipset iptables kmod netbase nftables python3 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* /var/log/* /usr/share/doc/*/changelog* /usr/share/man

FROM runtime AS build
# For building behind a package cache that has its own certificate authority.
ARG PIP_CERT=/etc/ssl/certs/ca-certificates.crt
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev python3-pip python3-venv
COPY requirements.lock /source/
RUN python3 -m venv --without-pip /opt/vipline \
    && pip --python /opt/vipline/bin/python install --no-cache-dir --require-hashes -r /source/requirements.lock
COPY pyproject.toml README.md /source/
COPY proxy /source/proxy
COPY backends /source/backends
# Image layers round file times, so bytecode that is checked by them would count as stale.
RUN pip --python /opt/vipline/bin/python install --no-cache-dir --no-deps /source \
    && python3 -m compileall -q -f --invalidation-mode unchecked-hash /opt/vipline/lib

FROM runtime
COPY --from=build /opt/vipline /opt/vipline
RUN ln -s /opt/vipline/bin/vipline /usr/local/bin/vipline \
    && printf '#!/bin/sh\nexec /opt/vipline/bin/python -m vipline.cli.kube_proxy "$@"\n' >/usr/local/bin/kube-proxy \
    && chmod 755 /usr/local/bin/kube-proxy
COPY deploy/go-runner /go-runner
ENTRYPOINT ["vipline"]
CMD ["run"]
