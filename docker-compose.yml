# Kafka and one worker on this machine. The worker needs three tokens in .env: see docs/operating.md.
name: haltwire

x-haltwire: &haltwire
  build: .
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  kafka:
    image: apache/kafka:3.8.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_LISTENERS: CONTAINERS://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: CONTAINERS://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTAINERS:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]
      interval: 15s
      timeout: 15s
      start_period: 60s
    restart: unless-stopped

  haltwire:
    <<: *haltwire
    env_file: [{path: .env, required: false}]
    environment:
      HALTWIRE_BROKERS: kafka:19092
      # For `haltwire tasks` on the host, which may have no route to the container's own address.
      HALTWIRE_ADVERTISED_URL: http://127.0.0.1:4318
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    volumes: ["./compose:/etc/haltwire:ro"]
    depends_on:
      kafka: {condition: service_healthy}
    stop_grace_period: 30s

  fleet:
    <<: *haltwire
    profiles: [fleet]
    command: [demo, --brokers, "kafka:19092"]
    healthcheck: {disable: true}
    depends_on:
      haltwire: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./helm/files/rules.yml:/etc/prometheus/rules.yml:ro
      - prometheus:/prometheus
    secrets: [metrics_token]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.2.0
    profiles: [monitoring]
    environment:
      # Anyone on this machine may look, and nobody can log in with the default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/haltwire.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./monitoring/grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./monitoring/grafana/provider.yml:/etc/grafana/provisioning/dashboards/haltwire.yml:ro
      - ./monitoring/grafana/dashboard.json:/etc/grafana/dashboards/haltwire.json:ro
    depends_on: [prometheus]
    restart: unless-stopped

secrets:
  metrics_token: {environment: HALTWIRE_METRICS_TOKEN}

volumes:
  kafka:
  prometheus:
