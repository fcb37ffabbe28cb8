apiVersion: 1
providers:
  - {name: haltwire, type: file, options: {path: /etc/grafana/dashboards}}
