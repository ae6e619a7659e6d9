apiVersion: v2
name: gradpool
description: A parameter server that does not wait for slow or dead workers
type: application
version: 0.1.0
appVersion: 0.1.0
# A shard learns its number from the label apps.kubernetes.io/pod-index, and the workers' Job has a
# backoffLimitPerIndex.
kubeVersion: ">=1.29.0-0"
