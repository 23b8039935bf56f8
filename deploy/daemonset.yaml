# vipline on every node. Set the image, the API server's address and the Pods' range.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: vipline
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: vipline
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:node-proxier
subjects:
  - kind: ServiceAccount
    name: vipline
    namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: vipline
  namespace: kube-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: vipline}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vipline}
    spec:
      serviceAccountName: vipline
      hostNetwork: true
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - operator: Exists
      containers:
        - name: vipline
          image: localhost/vipline
          args: [run, --hostname-override=$(NODE_NAME), --cluster-cidr=10.244.0.0/16]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            # The default is a ClusterIP, which works only once a proxy has programmed it.
            - {name: KUBERNETES_SERVICE_HOST, value: 192.0.2.1}
            - {name: KUBERNETES_SERVICE_PORT, value: "6443"}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          readinessProbe:
            exec:
              command: [vipline, ready]
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: 10256}
          volumeMounts:
            - {name: xtables-lock, mountPath: /run/xtables.lock}
      volumes:
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
