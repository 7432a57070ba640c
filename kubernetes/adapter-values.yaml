# Values for prometheus-adapter's Helm chart, which give the autoscaler its metrics.
rules:
  custom:
    # Seconds of queueing per second are the mean number of calls that wait.
    - seriesQuery: kernelwire_queue_seconds_sum{namespace!="",pod!=""}
      resources: &pods
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: ^kernelwire_queue_seconds_sum$, as: kernelwire_waiting_calls}
      metricsQuery: sum by (<<.GroupBy>>) (rate(<<.Series>>{<<.LabelMatchers>>}[2m]))
    - seriesQuery: kernelwire_waiting_requests{namespace!="",pod!=""}
      resources: *pods
      name: {matches: ^kernelwire_waiting_requests$, as: kernelwire_waiting_requests}
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
