apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: slotwise
spec:
  groups:
    - name: slotwise-padding
      rules:
        # Each ratio has a floor under its denominator, so that an idle pod's few steps raise nothing.
        - alert: SlotwiseTimeLost
          expr: |
            (
              sum by (namespace, pod, model) (rate(slotwise_padding_seconds_total[10m]))
                + sum by (namespace, pod, model) (rate(slotwise_no_graph_seconds_total[10m]))
            ) / (sum by (namespace, pod, model) (rate(slotwise_step_seconds_total[10m])) > 0.1) > 0.1
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.model }} in {{ $labels.pod }} loses an estimated {{ $value | humanizePercentage }} of its device time."
        - alert: SlotwiseHighTokenWaste
          expr: |
            sum by (namespace, pod, model) (rate(slotwise_padding_tokens_total[10m]))
              / (
                sum by (namespace, pod, model) (rate(slotwise_padding_tokens_total[10m]))
                  + sum by (namespace, pod, model) (rate(slotwise_tokens_total[10m]))
                > 100
              ) > 0.25
          for: 30m
          labels: {severity: info}
          annotations:
            summary: "{{ $value | humanizePercentage }} of the tokens of {{ $labels.model }} in {{ $labels.pod }} are padding."
        - alert: SlotwiseHighBlockWaste
          expr: |
            sum by (namespace, pod, model) (rate(slotwise_padding_kv_blocks_total{phase="decode"}[10m]))
              / (
                sum by (namespace, pod, model) (rate(slotwise_padding_kv_blocks_total{phase="decode"}[10m]))
                  + sum by (namespace, pod, model) (rate(slotwise_kv_blocks_total{phase="decode"}[10m]))
                > 100
              ) > 0.25
          for: 30m
          labels: {severity: info}
          annotations:
            summary: "{{ $value | humanizePercentage }} of the blocks that decodes of {{ $labels.model }} read in {{ $labels.pod }} are padding."
        - alert: SlotwiseBucketMisses
          expr: sum by (namespace, pod, model, phase) (increase(slotwise_bucket_misses_total[10m])) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.model }} in {{ $labels.pod }} keeps running {{ $labels.phase }} shapes that it did not warm."
        - alert: SlotwiseDecodesWithoutGraph
          expr: |
            sum by (namespace, pod, model) (rate(slotwise_decodes_without_graph_total[10m]))
              / (sum by (namespace, pod, model) (rate(slotwise_steps_total{composition="decode_only"}[10m])) > 1) > 0.05
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value | humanizePercentage }} of the decode steps of {{ $labels.model }} in {{ $labels.pod }} have no graph."
    - name: slotwise-health
      rules:
        - alert: SlotwiseDown
          expr: max by (namespace, pod) (up{container="slotwise"}) == 0
          for: 3m
          labels: {severity: warning}
          annotations:
            summary: "Slotwise in {{ $labels.pod }} does not answer. Its workers plan alone, or go unobserved."
        - alert: SlotwiseFallback
          expr: sum by (namespace, pod) (increase(slotwise_fallback_steps_total[10m])) > 0
          labels: {severity: warning}
          annotations:
            summary: "Workers in {{ $labels.pod }} have planned steps without the sidecar."
        - alert: SlotwiseSlow
          expr: |
            sum by (namespace, pod) (rate(slotwise_worker_wait_seconds_total[10m]))
              / (sum by (namespace, pod) (slotwise_workers) > 0) > 0.05
            or sum by (namespace, pod) (rate(slotwise_late_steps_total[10m]))
              / (sum by (namespace, pod) (rate(slotwise_steps_total[10m])) > 1) > 0.05
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "Workers in {{ $labels.pod }} wait long for Slotwise, or have stopped waiting."
        # No rate: a failure before the first scrape would show no increase.
        - alert: SlotwiseVerifierFailure
          expr: sum by (namespace, pod) (slotwise_verified_steps_total{result="failed"}) > 0
          labels: {severity: critical}
          annotations:
            summary: "A plan in {{ $labels.pod }} failed verification. The sidecar's log has the step."
        # No rate here either, and no wait: one fault can be a wrong answer.
        - alert: SlotwiseCacheFault
          expr: sum by (namespace, pod, kind) (slotwise_cache_faults_total) > 0
          labels: {severity: critical}
          annotations:
            summary: "A worker of {{ $labels.pod }} had a KV cache fault ({{ $labels.kind }}). /debug has the details."
        - alert: SlotwiseNoWorkers
          expr: sum by (namespace, pod) (slotwise_workers) == 0
          for: 2h
          labels: {severity: info}
          annotations:
            summary: "No worker is attached to Slotwise in {{ $labels.pod }}."
        - alert: SlotwiseEngineNotObserved
          expr: sum by (namespace, pod, reason) (slotwise_unobserved_engines) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "An engine that reports to {{ $labels.pod }} is not observed ({{ $labels.reason }}). /debug says why."
        - alert: SlotwiseObservationsLost
          expr: |
            sum by (namespace, pod) (rate(slotwise_observed_steps_total{result!="counted"}[10m]))
              / sum by (namespace, pod) (rate(slotwise_observed_steps_total[10m])) > 0.05
          for: 15m
          labels: {severity: info}
          annotations:
            summary: "{{ $value | humanizePercentage }} of the steps reported to {{ $labels.pod }} are not counted."
