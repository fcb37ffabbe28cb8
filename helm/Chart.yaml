apiVersion: v2
name: haltwire
description: An alert engine on Kafka for fleets of AI agents
type: application
version: 0.1.0
appVersion: 0.1.0
