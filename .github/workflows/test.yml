name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        python: ["3.14", "3.15"]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    container: python:${{ matrix.python }}-bookworm # .ci/install-tools is for Debian
    services:
      kafka:
        image: apache/kafka:3.8.0
        env:
          KAFKA_NODE_ID: 1
          KAFKA_PROCESS_ROLES: broker,controller
          KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
          KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
          KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
          KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
          KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
          KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
          KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
          KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
          KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
        options: >-
          --health-cmd "/opt/kafka/bin/kafka-broker-api-versions.sh --bootstrap-server localhost:9092"
          --health-interval 10s --health-timeout 15s --health-retries 12
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: make lint
      - name: Test against the embedded broker, and then Apache Kafka
        shell: bash
        run: |
          # shellcheck source=/dev/null
          . .ci/install-tools
          make test
          HALTWIRE_TEST_BROKERS=kafka:9092 make test

  installs:
    strategy:
      fail-fast: false
      matrix:
        target: [test-upgrade, test-packages, test-frameworks]
    runs-on: ubuntu-24.04 # which has Chromium, for browser-use
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # the release is built from its commit
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.14
            3.15
      - uses: actions/setup-node@v6
        with:
          node-version: 26
      - run: make ${{ matrix.target }}

  compose:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
      - name: Start everything
        run: |
          printf 'HALTWIRE_%s_TOKEN=%s\n' AGENT "$(openssl rand -hex 16)" OPERATOR "$(openssl rand -hex 16)" \
            METRICS "$(openssl rand -hex 16)" > .env
          docker compose --profile fleet --profile monitoring up --build --wait
      - run: docker compose exec -T haltwire haltwire check --kafka
      - if: failure()
        run: docker compose --profile fleet --profile monitoring logs
