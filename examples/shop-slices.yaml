# shop.yaml, with the EndpointSlices that a control plane would write for it.
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: Node
    metadata: {name: node-1}
    status:
      addresses: [{type: InternalIP, address: 192.168.50.2}]
  - apiVersion: v1
    kind: Service
    metadata: {name: web, namespace: shop}
    spec:
      type: NodePort
      clusterIP: 10.96.0.10
      externalTrafficPolicy: Local
      ports: [{name: http, port: 80, nodePort: 30080}]
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: web-x7k2p, namespace: shop, labels: {kubernetes.io/service-name: web}}
    addressType: IPv4
    ports: [{name: http, port: 8080}]
    endpoints:
      - {addresses: [10.244.1.11], nodeName: node-1}
      - {addresses: [10.244.2.31], nodeName: node-2}
  - apiVersion: v1
    kind: Service
    metadata: {name: db, namespace: shop}
    spec:
      clusterIP: 10.96.0.20
      ports: [{port: 5432}]
  - apiVersion: discovery.k8s.io/v1
    kind: EndpointSlice
    metadata: {name: db-m4q9z, namespace: shop, labels: {kubernetes.io/service-name: db}}
    addressType: IPv4
    ports: [{port: 5432}]
    endpoints:
      - addresses: [192.168.70.5]
