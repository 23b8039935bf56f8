# It says what would change on one node, with kube-proxy's own account and configuration. It changes nothing.
apiVersion: batch/v1
kind: Job
metadata:
  name: vipline-preflight
  namespace: kube-system
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 600
  template:
    spec:
      nodeName: CHOSEN-NODE
      restartPolicy: Never
      serviceAccountName: kube-proxy
      hostNetwork: true
      tolerations:
        - operator: Exists
      containers:
        - name: preflight
          image: localhost/vipline:0.4.0
          # To ask about another mode than kube-proxy's, add --proxy-mode=MODE.
          args: [preflight, --config=/var/lib/kube-proxy/config.conf, --hostname-override=$(NODE_NAME)]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          securityContext:
            # The kernel asks for these even to read rules.
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: kube-proxy, mountPath: /var/lib/kube-proxy, readOnly: true}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
      volumes:
        - name: kube-proxy
          configMap: {name: kube-proxy}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
