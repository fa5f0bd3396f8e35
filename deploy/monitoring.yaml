# For the Prometheus Operator, beside rayservice.yaml. See docs/guides/operations.md.
# The head's /metrics covers every ingress and replica.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: gptj-serve
spec:
  selector:
    matchLabels: {app.kubernetes.io/instance: gptj-serve, ray.io/node-type: head}
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      interval: 15s
      authorization:
        credentials: {name: gptj-serve, key: api-key}
      relabelings:
        - {targetLabel: job, replacement: gptj-serve}
---
# Without the operator, what is under `spec` is a rule file.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gptj-serve
spec:
  groups:
    - name: gptj-serve
      rules:
        - alert: GptjUnreachable
          expr: max by (job) (up{job="gptj-serve"}) < 1
          for: 2m
          labels: {severity: critical}
          annotations: {summary: The server does not answer Prometheus.}
        - alert: GptjWaitingForAReplica
          expr: sum by (job) (gptj_prompts_in_flight) * (max by (job) (gptj_replicas_ready) == bool 0) > 0
          for: 10m
          labels: {severity: critical}
          annotations: {summary: Requests are waiting and no replica is ready.}
        - alert: GptjErrors
          expr: >-
            (sum by (job) (rate(gptj_requests_total{status=~"5.."}[5m]))
            or 0 * sum by (job) (gptj_requests_total))
            / sum by (job) (rate(gptj_requests_total[5m])) > 0.01
          for: 5m
          labels: {severity: critical}
          annotations: {summary: More than 1% of requests fail.}
        - alert: GptjFull
          expr: sum by (job) (rate(gptj_rejections_total[5m])) > 0
          for: 10m
          labels: {severity: warning}
          annotations: {summary: Requests are refused with 429. Raise max_replicas.}
        - alert: GptjLongQueue
          expr: histogram_quantile(0.95, sum by (job, le) (rate(gptj_queue_seconds_bucket[5m]))) > 10
          for: 10m
          labels: {severity: warning}
          annotations: {summary: One request in twenty waits over 10 s to begin.}
        - alert: GptjAdapterFailing
          expr: max by (job) (gptj_adapters_failing) > 0
          for: 1m
          labels: {severity: warning}
          annotations: {summary: A folder of adapters_dir is not served as it is. /v1/models says why.}
        - alert: GptjLosingReplicas
          expr: sum by (job) (rate(gptj_resumes_total[5m])) > 0
          for: 15m
          labels: {severity: warning}
          annotations: {summary: Replicas keep dying or freezing under their requests.}
