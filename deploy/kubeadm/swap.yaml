# A patch that puts vipline into kubeadm's kube-proxy DaemonSet. The image and the probes are one revision, so one
# `kubectl rollout undo` takes back both. That matters, since kube-proxy's own image cannot pass the startup probe.
spec:
  minReadySeconds: 5
  template:
    spec:
      containers:
        - name: kube-proxy
          image: localhost/vipline:0.4.0
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          # Without probes a Pod is ready as soon as it starts, and a bad image rolls over every node.
          # /livez answers before the rules are in, so it is this probe that holds a rollout back.
          startupProbe:
            exec:
              command: [vipline, ready]
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /livez, port: 10256}
            timeoutSeconds: 5
