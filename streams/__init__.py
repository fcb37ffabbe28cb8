"""The stages wired together: on Faust and Kafka, and in memory for replay."""
