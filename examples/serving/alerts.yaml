# Prometheus rules for `slotrec serve`. docs/serve/monitoring.md explains the metrics.
groups:
  - name: slotrec
    rules:
      - alert: FeatureHasDrifted
        expr: slotrec_feature_drift > 0.3
        for: 15m
        annotations:
          summary: "{{ $labels.feature }} differs from the training rows. See slotrec drift."
      - alert: MeanScoreHasMoved
        expr: |
          abs(ln(
            (sum(rate(slotrec_score_sum[30m])) / sum(rate(slotrec_score_count[30m])))
            / (sum(rate(slotrec_score_sum[30m] offset 1d)) / sum(rate(slotrec_score_count[30m] offset 1d)))
          )) > ln(vector(1.5))
        for: 15m
        annotations:
          summary: The mean score differs from yesterday's by half. After a swap, see slotrec rollback.
      - alert: FeatureIsMissing
        expr: |
          sum by (feature) (rate(slotrec_feature_missing_total[15m]))
          / sum by (feature) (rate(slotrec_feature_rows_total[15m])) > 0.9
        for: 15m
        annotations:
          summary: "Requests lack {{ $labels.feature }}. Leave out of this rule any feature that is rare by nature."
      - alert: ModelIsOld
        expr: time() - slotrec_bundle_created_seconds > 2 * 86400
        annotations:
          summary: No bundle has come for two days. The gate may have stopped the job; see slotrec status.
      - alert: BundleWasRefused
        expr: increase(slotrec_swaps_total{result="refused"}[1h]) > 0
        annotations:
          summary: A new bundle is damaged or incomplete. /v1/model says how.
      - alert: RequestsFail
        expr: sum(rate(slotrec_requests_total{status=~"5.."}[5m])) / sum(rate(slotrec_requests_total[5m])) > 0.01
        for: 5m
        annotations:
          summary: More than 1% of the requests fail.
