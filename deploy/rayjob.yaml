# A run on KubeRay, with GPU workers that the autoscaler adds. docs/guides/deploy.md walks through it.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shardwise-clicks
spec:
  entrypoint: shardwise train /mnt/shared/jobs/clicks.yaml --run-dir /mnt/shared/runs/clicks --workers 1:8 --set workers.device=cuda
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "600"
  # Each try is the same command on a new cluster, and so a resume.
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      # No CPUs for Ray, so that no worker lands beside the driver.
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: &image YOUR_REGISTRY/shardwise  # CHANGE
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /mnt/shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: shardwise-shared}  # CHANGE: a ReadWriteMany claim
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                # A resize stages a worker's rows in this memory.
                resources:
                  limits: {cpu: "6", memory: 64Gi, nvidia.com/gpu: 1}
                volumeMounts: *mounts
            volumes: *volumes
