# A small shop, as Services and Pods. shop-slices.yaml is the same with EndpointSlices.
apiVersion: v1
kind: Node
metadata:
  name: node-1
status:
  addresses:
    - {type: InternalIP, address: 192.168.50.2}
---
apiVersion: v1
kind: Service
metadata:
  name: web
  namespace: shop
  creationTimestamp: "2026-01-05T09:00:00Z"
spec:
  type: NodePort
  clusterIP: 10.96.0.10
  externalTrafficPolicy: Local
  selector: {app: web}
  ports:
    - {name: http, port: 80, targetPort: http, nodePort: 30080}
---
apiVersion: v1
kind: Pod
metadata: {name: web-1, namespace: shop, labels: {app: web}}
spec:
  nodeName: node-1
  containers:
    - {name: web, ports: [{name: http, containerPort: 8080}]}
status:
  phase: Running
  podIP: 10.244.1.11
  conditions: [{type: Ready, status: "True"}]
---
apiVersion: v1
kind: Pod
metadata: {name: web-2, namespace: shop, labels: {app: web}}
spec:
  nodeName: node-2
  containers:
    - {name: web, ports: [{name: http, containerPort: 8080}]}
status:
  phase: Running
  podIP: 10.244.2.31
  conditions: [{type: Ready, status: "True"}]
---
apiVersion: v1
kind: Pod
metadata: {name: web-3, namespace: shop, labels: {app: web}}
spec:
  nodeName: node-1
  containers:
    - {name: web, ports: [{name: http, containerPort: 8080}]}
status:
  phase: Failed
  podIP: 10.244.1.12
---
# With no selector, a Service takes its Endpoints object.
apiVersion: v1
kind: Service
metadata: {name: db, namespace: shop}
spec:
  clusterIP: 10.96.0.20
  ports:
    - port: 5432
---
apiVersion: v1
kind: Endpoints
metadata: {name: db, namespace: shop}
subsets:
  - addresses: [{ip: 192.168.70.5}]
    ports: [{port: 5432}]
