# GPT-J-6B on Kubernetes with KubeRay 1.6 or later. See docs/guides/deployment.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: gptj-serve
spec:
  # When the image or the pods change, the old cluster outlasts drain_timeout.
  rayClusterDeletionDelaySeconds: 330
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    # With a proxy on each worker, a lost GPU pod would take other pods' connections with it.
    proxy_location: HeadOnly
    logging_config: {enable_access_log: false}
    # What `serve run serve_app:app` sets by itself, and a config file has to say.
    controller_options:
      runtime_env:
        env_vars:
          RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
          RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
          RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
          RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "2000"
          RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
          RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "60"
          RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "1"
          RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: serve_app.cluster.logs.hush_controller
          RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: serve_app.serving.proxy.middlewares
          RAY_SERVE_ENABLE_HA_PROXY: "1"
          RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"
          RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "2"
          RAY_SERVE_HAPROXY_RETRIES: "100"
          RAY_SERVE_HAPROXY_METRICS_REPORT_INTERVAL_S: "inf"
    applications:
      - name: default
        import_path: serve_app:app
        route_prefix: /
        args:
          model: EleutherAI/gpt-j-6b
          device: cuda
          min_replicas: 1
          max_replicas: 4
          ingress_replicas: 2
  rayClusterConfig:
    rayVersion: 2.61.0
    # Named, so that the token stays the same through an upgrade.
    authOptions: {mode: token, secretName: gptj-serve-ray}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    # Downloads and converts once, keeps the weights in its object store, and runs the ingress.
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        object-store-memory: "15000000000"
      template:
        metadata:
          labels: {app.kubernetes.io/instance: gptj-serve}
          annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
        spec:
          securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
          containers:
            - name: ray-head
              image: &image gptj-serve:latest  # Build deploy/Dockerfile and name your copy here.
              env:
                - {name: GPTJ_API_KEY_FILE, value: /keys/api-key}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: gptj-serve, key: hf-token, optional: true}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8080}
              resources:
                requests: {cpu: 4, memory: 28Gi, ephemeral-storage: 40Gi}
                limits: {memory: 28Gi}
              volumeMounts:
                - {name: cache, mountPath: /cache}
                # With no subPath, so that the file follows the secret when a key is rotated.
                - {name: keys, mountPath: /keys, readOnly: true}
          volumes:
            # The node's own disk needs no storage class, and an upgrade's two heads have one each.
            - name: cache
              emptyDir: {}
            - name: keys
              secret:
                secretName: gptj-serve
                items: [{key: api-key, path: api-key}]
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                resources:
                  requests: {cpu: 3, memory: 12Gi, nvidia.com/gpu: 1}
                  limits: {cpu: 3, memory: 12Gi, nvidia.com/gpu: 1}
---
# Requests outlive any worker, but not the head.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gptj-serve-head
spec:
  minAvailable: 1
  selector:
    matchLabels: {app.kubernetes.io/instance: gptj-serve, ray.io/node-type: head}
