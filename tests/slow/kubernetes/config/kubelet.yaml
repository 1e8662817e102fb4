apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://@CLUSTER@/containerd.sock
authentication:
  x509: {clientCAFile: ca.crt}
cgroupDriver: cgroupfs
cgroupRoot: /@CGROUP@
podPidsLimit: 128
# The rest keeps it away from the machine that it shares.
protectKernelDefaults: true
oomScoreAdj: 0
makeIPTablesUtilChains: false
failSwapOn: false
resolvConf: ""
volumePluginDir: "@CLUSTER@/plugins"
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 1Mi}
