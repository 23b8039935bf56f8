# Prometheus rules for vipline. They name no job, so they also work where it is scraped as kube-proxy. A metric that
# kube-proxy exports too is joined with vipline_build_info, so they say nothing about the nodes that run kube-proxy.
groups:
  - name: vipline
    rules:
      - alert: ViplineDown
        expr: up == 0 and on (job, instance) last_over_time(vipline_build_info[1d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "vipline on {{ $labels.instance }} cannot be scraped, and its rules may be going stale."
      - alert: ViplineRestarting
        expr: changes(process_start_time_seconds[30m]) > 3 and on (job, instance) vipline_build_info
        labels: {severity: warning}
        annotations:
          summary: "vipline on {{ $labels.instance }} keeps restarting. Read the log of its previous container."
      # There is no periodic sync, so an old last sync is a fault only if a change has come since.
      - alert: ViplineRulesStale
        expr: |
          max by (job, instance) (kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds)
          unless max by (job, instance) (kubeproxy_sync_proxy_rules_last_timestamp_seconds) > time() - 120
          unless max by (job, instance) (kubeproxy_sync_proxy_rules_last_timestamp_seconds)
            >= max by (job, instance) (kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds)
          and on (job, instance) vipline_build_info
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "A change has not reached the kernel of {{ $labels.instance }}. Run vipline status there."
      - alert: ViplineApiUnreachable
        expr: vipline_api_last_contact_age_seconds > 60
        for: 4m
        labels: {severity: critical}
        annotations:
          summary: "vipline on {{ $labels.instance }} hears nothing from the API server, and serves what it last knew."
      - alert: ViplineSyncsFailing
        expr: increase(vipline_sync_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Writes to the kernel of {{ $labels.instance }} keep failing. The log says why."
      - alert: ViplineProgrammingSlow
        expr: |
          histogram_quantile(0.9,
            sum by (job, instance, le) (rate(kubeproxy_network_programming_duration_seconds_bucket[10m]))) > 10
          and on (job, instance) vipline_build_info
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Changes of endpoints take more than 10 s to reach the kernel of {{ $labels.instance }}."
      - alert: ViplineRulesKeepBeingChanged
        expr: increase(vipline_drift_repairs_total[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "Another program keeps changing vipline's rules on {{ $labels.instance }}. Run vipline doctor there."
      - alert: ViplineAffinityFull
        expr: increase(vipline_affinity_overflows_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no room to remember more clients, so new ones get no session affinity."
      # Every node sees the same Services, so each of the rest is one alert for the cluster.
      - alert: ViplineServicesNotServed
        expr: max by (job) (vipline_skipped_objects + vipline_conflicts) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Parts of Services are not served. vipline status names them."
      - alert: ViplineEndpointsEjected
        expr: max by (job) (vipline_ejected_endpoints) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Ready endpoints fail vipline's health checks. vipline status names them."
      # Needs --service-metrics. Many clients end with a reset, and source ranges drop on purpose, so neither counts.
      - alert: ViplineConnectionsFailing
        expr: |
          (sum by (job, namespace, service) (
            rate(vipline_service_connection_failures_total{reason=~"refused|unanswered|no_endpoints"}[5m])) > 0.02)
          / sum by (job, namespace, service) (rate(vipline_service_connections_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Connections to {{ $labels.namespace }}/{{ $labels.service }} are failing.
            Run kubectl vipline connections {{ $labels.namespace }}/{{ $labels.service }} --by client.
      - alert: ViplineAnnotationsIgnored
        expr: max by (job) (vipline_degraded) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Annotations of Services do not have their effect. vipline status names them."
