apiVersion: v2
name: vipline
description: A Service proxy for Linux, and a drop-in replacement for kube-proxy
version: 0.4.0
appVersion: 0.4.0
# EndpointSlices of discovery.k8s.io/v1 came with 1.21. The tests run 1.34.
kubeVersion: ">=1.21.0-0"
