"""An alert engine on Kafka for fleets of AI agents."""
