image:
  # Required: where you have pushed the image of deploy/Dockerfile.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
# Names of Secrets.
imagePullSecrets: []

shards: 3
clusterDomain: cluster.local

# Either name both Secrets, or set insecure.
security:
  # Has tls.crt, tls.key and ca.crt. The certificate is for *.NAME.NAMESPACE.svc.cluster.local.
  tlsSecret: ""
  # Has the key "token".
  tokenSecret: ""
  # Lets whoever can reach a shard read and change everything.
  insecure: false

# Gives each shard a second daemon, which takes over with nothing lost. It needs etcd.endpoints, and
# cannot be turned on or off later.
standbys:
  enabled: false
  # The label of nodes in which a shard's two daemons must differ.
  topologyKey: kubernetes.io/hostname

# Your own etcd, for the standbys.
etcd:
  # Its members, as HOST:PORT.
  endpoints: []
  # The job's name there, by default NAMESPACE.NAME. A job on new volumes needs a new one.
  cluster: ""
  # Has ca.crt, and turns TLS on.
  caSecret: ""
  # Has tls.crt and tls.key, if etcd asks for a client's certificate.
  certSecret: ""
  # Needs readwrite on the prefix /gradpool/CLUSTER/.
  user: ""
  # Has the key "password".
  passwordSecret: ""

checkpointEvery: 60s
# A shard that is told to stop first has the cluster write a checkpoint, and keeps trying for this
# long. It goes as soon as that is written. A primary instead waits this long for its standby to
# catch up, and hands over.
terminationGracePeriodSeconds: 1800
# How long a shard may take before it listens. A lone one restores its checkpoint first.
startupSeconds: 600

persistence:
  # Each daemon gets a volume of this size and class.
  size: 20Gi
  storageClass: ""
  # Or all share this ReadWriteMany claim, and then their number can change. Not with standbys.
  sharedClaim: ""

# Whoever can reach this port sees names and progress, though no weights. It has neither TLS nor a
# token, so the chart passes --insecure-metrics.
metrics:
  enabled: false
  port: 9741

# More flags for `gradpool serve`.
extraArgs: []
# The daemon keeps to 80% of its memory limit.
resources:
  requests: {cpu: "1", memory: 4Gi}
  limits: {memory: 4Gi}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}

# With an image, a Job runs the workers. They are given the address, the token and the CA.
worker:
  image: ""
  # By default the image's.
  command: []
  replicas: 4
  # Failures after which one worker is given up. Pre-emptions and evictions do not count.
  backoffLimit: 20
  env: []
  resources: {}
  securityContext:
    runAsNonRoot: true
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
