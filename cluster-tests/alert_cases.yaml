# This is for `promtool test rules`. Each alert is silent at first, and then fires for the right nodes alone.
rule_files: [../deploy/chart/alerts.yaml]
tests:
  # A node that ran vipline is down. One that runs kube-proxy is not our business.
  - interval: 1m
    input_series:
      - {series: 'up{job="proxy", instance="bad"}', values: 1x5 0x35}
      - {series: 'vipline_build_info{job="proxy", instance="bad"}', values: 1x5 stale}
      - {series: 'up{job="proxy", instance="good"}', values: 1x40}
      - {series: 'vipline_build_info{job="proxy", instance="good"}', values: 1x40}
      - {series: 'up{job="proxy", instance="kube-proxy"}', values: 0x40}
    alert_rule_test:
      - {alertname: ViplineDown, eval_time: 8m}
      - alertname: ViplineDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: proxy, instance: bad, severity: critical}
            exp_annotations:
              summary: vipline on bad cannot be scraped, and its rules may be going stale.
  # One restart is an upgrade.
  - interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{job="proxy", instance="bad"}', values: 0+60x40}
      - {series: 'process_start_time_seconds{job="proxy", instance="good"}', values: 0x5 300x35}
      - {series: 'process_start_time_seconds{job="proxy", instance="kube-proxy"}', values: 0+60x40}
      - {series: 'vipline_build_info{job="proxy", instance="bad"}', values: 1x40}
      - {series: 'vipline_build_info{job="proxy", instance="good"}', values: 1x40}
    alert_rule_test:
      - {alertname: ViplineRestarting, eval_time: 2m}
      - alertname: ViplineRestarting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: proxy, instance: bad, severity: warning}
            exp_annotations:
              summary: vipline on bad keeps restarting. Read the log of its previous container.
  # An idle node has an old last sync, and a busy one always has a change waiting. Both are well.
  - interval: 1m
    input_series:
      - {series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{job="proxy", instance="stuck"}', values: 0x4 300x35}
      - {series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{job="proxy", instance="stuck"}', values: 1x40}
      - {series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{job="proxy", instance="unsynced"}', values: _x5 300x35}
      - {series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{job="proxy", instance="idle"}', values: 1x40}
      - {series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{job="proxy", instance="idle"}', values: 2x40}
      - {series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{job="proxy", instance="busy"}', values: 0+60x40}
      - {series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{job="proxy", instance="busy"}', values: -1+60x40}
      - {series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{job="proxy", instance="kube-proxy"}', values: 300x40}
      - {series: 'vipline_build_info{job="proxy", instance="stuck"}', values: 1x40}
      - {series: 'vipline_build_info{job="proxy", instance="unsynced"}', values: 1x40}
      - {series: 'vipline_build_info{job="proxy", instance="idle"}', values: 1x40}
      - {series: 'vipline_build_info{job="proxy", instance="busy"}', values: 1x40}
    alert_rule_test:
      - {alertname: ViplineRulesStale, eval_time: 7m}
      - alertname: ViplineRulesStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: proxy, instance: stuck, severity: critical}
            exp_annotations:
              summary: A change has not reached the kernel of stuck. Run vipline status there.
          - exp_labels: {job: proxy, instance: unsynced, severity: critical}
            exp_annotations:
              summary: A change has not reached the kernel of unsynced. Run vipline status there.
  # A quiet API server is heard from every 35 s.
  - interval: 1m
    input_series:
      - {series: 'vipline_api_last_contact_age_seconds{job="proxy", instance="bad"}', values: 0+60x40}
      - {series: 'vipline_api_last_contact_age_seconds{job="proxy", instance="good"}', values: 34x40}
    alert_rule_test:
      - {alertname: ViplineApiUnreachable, eval_time: 4m}
      - alertname: ViplineApiUnreachable
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: proxy, instance: bad, severity: critical}
            exp_annotations:
              summary: vipline on bad hears nothing from the API server, and serves what it last knew.
  # A single failure is tried again, and is no alarm.
  - interval: 1m
    input_series:
      - {series: 'vipline_sync_failures_total{job="proxy", instance="bad"}', values: 0+1x40}
      - {series: 'vipline_sync_failures_total{job="proxy", instance="good"}', values: 0x8 1x30}
    alert_rule_test:
      - {alertname: ViplineSyncsFailing, eval_time: 8m}
      - alertname: ViplineSyncsFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: proxy, instance: bad, severity: warning}
            exp_annotations:
              summary: Writes to the kernel of bad keep failing. The log says why.
  # Every change of the bad node takes between 10 and 30 s.
  - interval: 1m
    input_series:
      - {series: 'kubeproxy_network_programming_duration_seconds_bucket{job="proxy", instance="bad", le="10"}', values: 0x40}
      - {series: 'kubeproxy_network_programming_duration_seconds_bucket{job="proxy", instance="bad", le="30"}', values: 0+5x40}
      - {series: 'kubeproxy_network_programming_duration_seconds_bucket{job="proxy", instance="bad", le="+Inf"}', values: 0+5x40}
      - {series: 'kubeproxy_network_programming_duration_seconds_bucket{job="proxy", instance="good", le="10"}', values: 0+5x40}
      - {series: 'kubeproxy_network_programming_duration_seconds_bucket{job="proxy", instance="good", le="30"}', values: 0+5x40}
      - {series: 'kubeproxy_network_programming_duration_seconds_bucket{job="proxy", instance="good", le="+Inf"}', values: 0+5x40}
      - {series: 'vipline_build_info{job="proxy", instance="bad"}', values: 1x40}
      - {series: 'vipline_build_info{job="proxy", instance="good"}', values: 1x40}
    alert_rule_test:
      - {alertname: ViplineProgrammingSlow, eval_time: 10m}
      - alertname: ViplineProgrammingSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: proxy, instance: bad, severity: warning}
            exp_annotations:
              summary: Changes of endpoints take more than 10 s to reach the kernel of bad.
  # One reload of a firewall is no alarm.
  - interval: 1m
    input_series:
      - {series: 'vipline_drift_repairs_total{job="proxy", instance="bad"}', values: 0+1x40}
      - {series: 'vipline_drift_repairs_total{job="proxy", instance="good"}', values: 0x5 1x35}
    alert_rule_test:
      - {alertname: ViplineRulesKeepBeingChanged, eval_time: 2m}
      - alertname: ViplineRulesKeepBeingChanged
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: proxy, instance: bad, severity: warning}
            exp_annotations:
              summary: Another program keeps changing vipline's rules on bad. Run vipline doctor there.
  # An overflow of long ago does not count.
  - interval: 1m
    input_series:
      - {series: 'vipline_affinity_overflows_total{job="proxy", instance="bad"}', values: 0x10 1+1x30}
      - {series: 'vipline_affinity_overflows_total{job="proxy", instance="good"}', values: 7x40}
    alert_rule_test:
      - {alertname: ViplineAffinityFull, eval_time: 5m}
      - alertname: ViplineAffinityFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: proxy, instance: bad, severity: warning}
            exp_annotations:
              summary: bad has no room to remember more clients, so new ones get no session affinity.
  # Two nodes with a problem make one alert.
  - interval: 1m
    input_series:
      - {series: 'vipline_skipped_objects{job="proxy", instance="one"}', values: 1x40}
      - {series: 'vipline_conflicts{job="proxy", instance="one"}', values: 0x40}
      - {series: 'vipline_skipped_objects{job="proxy", instance="two"}', values: 0x40}
      - {series: 'vipline_conflicts{job="proxy", instance="two"}', values: 1x40}
    alert_rule_test:
      - {alertname: ViplineServicesNotServed, eval_time: 10m}
      - alertname: ViplineServicesNotServed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: proxy, severity: warning}
            exp_annotations:
              summary: Parts of Services are not served. vipline status names them.
  # One node is enough, since it may be the only one that is cut off.
  - interval: 1m
    input_series:
      - {series: 'vipline_ejected_endpoints{job="proxy", instance="one"}', values: 2x40}
      - {series: 'vipline_ejected_endpoints{job="proxy", instance="two"}', values: 0x40}
    alert_rule_test:
      - {alertname: ViplineEndpointsEjected, eval_time: 10m}
      - alertname: ViplineEndpointsEjected
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: proxy, severity: warning}
            exp_annotations:
              summary: Ready endpoints fail vipline's health checks. vipline status names them.
  # Two nodes with a problem make one alert.
  - interval: 1m
    input_series:
      - {series: 'vipline_degraded{job="proxy", instance="one"}', values: 1x40}
      - {series: 'vipline_degraded{job="proxy", instance="two"}', values: 1x40}
    alert_rule_test:
      - {alertname: ViplineAnnotationsIgnored, eval_time: 10m}
      - alertname: ViplineAnnotationsIgnored
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: proxy, severity: info}
            exp_annotations:
              summary: Annotations of Services do not have their effect. vipline status names them.
  # A tenth of db's connections fail. Those of web fail seldom, or end with a reset.
  - interval: 1m
    input_series:
      - {series: 'vipline_service_connections_total{job="proxy", namespace="shop", service="db"}', values: 0+600x40}
      - {series: 'vipline_service_connections_total{job="proxy", namespace="shop", service="web"}', values: 0+600x40}
      - series: 'vipline_service_connection_failures_total{job="proxy", namespace="shop", service="db", reason="refused"}'
        values: 0+60x40
      - series: 'vipline_service_connection_failures_total{job="proxy", namespace="shop", service="web", reason="refused"}'
        values: 0+6x40
      - series: 'vipline_service_connection_failures_total{job="proxy", namespace="shop", service="web", reason="reset"}'
        values: 0+600x40
    alert_rule_test:
      - {alertname: ViplineConnectionsFailing, eval_time: 5m}
      - alertname: ViplineConnectionsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: proxy, namespace: shop, service: db, severity: warning}
            exp_annotations:
              summary: Connections to shop/db are failing. Run kubectl vipline connections shop/db --by client.
