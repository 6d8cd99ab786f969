# Run from this folder: serve run ray_serve.yaml
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: stoker
    import_path: ray_serve:build
    args:
      command: [stoker, serve, HuggingFaceTB/SmolLM2-135M-Instruct]
    deployments:
      - name: Stoker
        ray_actor_options:
          # For a card each, add num_gpus: 1. On CPUs, give the command as many --threads as here.
          num_cpus: 1
        max_ongoing_requests: 256
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4
          target_ongoing_requests: 64
          upscale_delay_s: 10
          downscale_delay_s: 600
        health_check_period_s: 2
        graceful_shutdown_timeout_s: 300
        # Requests with the same X-Session-Id header reach the same replica, and so its cache.
        request_router_config:
          request_router_class: ray.serve.experimental.consistent_hash_router.ConsistentHashRouter
