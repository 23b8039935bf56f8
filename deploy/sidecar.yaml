# A Pod with Service addresses of its own. The application starts once the rules are in.
apiVersion: v1
kind: ConfigMap
metadata:
  name: vipline-services
data:
  db.yaml: |
    apiVersion: v1
    kind: Service
    metadata: {name: db}
    spec:
      clusterIP: 10.96.0.20
      ports: [{port: 5432}]
    ---
    apiVersion: v1
    kind: Endpoints
    metadata: {name: db}
    subsets:
      - addresses: [{ip: 192.0.2.10}, {ip: 192.0.2.11}]
        ports: [{port: 5432}]
---
apiVersion: v1
kind: Pod
metadata:
  name: app-with-vipline
spec:
  initContainers:
    - name: vipline
      image: localhost/vipline:0.4.0
      restartPolicy: Always
      args: [run, -f, /etc/vipline, --cleanup-on-exit]
      resources:
        requests: {cpu: 10m, memory: 48Mi}
      securityContext:
        capabilities: {drop: [ALL], add: [NET_ADMIN]}
        readOnlyRootFilesystem: true
      startupProbe:
        exec:
          command: [vipline, ready]
        periodSeconds: 1
        timeoutSeconds: 5
        failureThreshold: 60
      volumeMounts:
        - {name: services, mountPath: /etc/vipline, readOnly: true}
  containers:
    - name: app
      image: localhost/your-application
  volumes:
    - name: services
      configMap: {name: vipline-services}
