image:
  repository: localhost/vipline
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # These are names of Secrets.
  pullSecrets: []

# It is nftables, iptables, ipvs or userspace. The default is that of kubeProxyConfigMap, or else nftables.
# In userspace mode, replacing a Pod resets the open connections of its node.
mode: ""

# This ConfigMap has the keys config.conf and kubeconfig.conf, as kubeadm's kube-proxy does. With it, apiServer and
# clusterCIDR can stay empty.
kubeProxyConfigMap: ""

# The API server's own address. Its ClusterIP would not do, since that works only once a proxy has programmed it.
apiServer:
  host: ""
  port: 6443

# The Pods' range, or one for each family with a comma between them.
clusterCIDR: ""

# With this, vipline runs only on nodes that have the label vipline/canary=true, and only once kube-proxy has left.
canary: false

failover:
  # Retry a refused or unanswered connection on another endpoint, and steer new ones away from endpoints that fail.
  enabled: true
  # Also move or reset open connections and sticky clients when their endpoint is dead (--passive-health-checks).
  evict: false

# What tenants may do with the vipline/ annotations. Null or empty keeps the flag's default: see docs/configuration.md.
limits:
  # Whether to obey annotations at all, and if so in which namespaces. Empty means all.
  annotations: true
  annotationNamespaces: []
  # CIDRs in which http checks may also probe hand-written endpoints.
  healthCheckAddresses: []
  # CIDRs of the external and load-balancer addresses that port ranges may cover.
  portRangeAddresses: []
  maxRangePorts: null
  # Ports times addresses times endpoints of annotated Services: for one, for a namespace, and for all.
  maxAnnotatedSize: null
  maxNamespaceAnnotatedSize: null
  maxNodeAnnotatedSize: null

# These are more flags of `vipline run`.
extraArgs: []

# Whether to watch Pods, for their weights. It adds a role that may read all Pods.
watchPods: false

# In nftables, iptables and userspace modes, only the init container that sets the sysctls is privileged. This makes the
# proxy itself privileged too, as it always is in other modes and when the mode comes from kubeProxyConfigMap.
privileged: false

# They cover about 10,000 Services of 5 endpoints: see docs/performance.md. There is no limit, because a proxy that is
# throttled or killed leaves its node with stale rules.
resources:
  requests:
    cpu: 50m
    memory: 128Mi

metrics:
  # Whether metrics are served on the node's address, with no authentication. Otherwise they are on localhost.
  expose: false
  port: 10249
  # Whether to count connections, and their failures, for each Service.
  perService: false
  # Whether to be scraped as the job kube-proxy, for kube-prometheus-stack's alert and dashboard. It implies expose.
  asKubeProxy: false
  # These two need the Prometheus operator. The PodMonitor implies expose.
  podMonitor: false
  prometheusRule: false
  # These go on both, for a Prometheus that selects by label.
  labels: {}

# The probes ask /livez here. It has to agree with kubeProxyConfigMap, if that names another port.
healthzPort: 10256

nodeSelector: {}
tolerations:
  - operator: Exists

# How long a new Pod has to stay ready before the next node gets one, and how many nodes may go at once.
minReadySeconds: 5
maxUnavailable: 1
