from offline_prompts_baselines.cli import main

main()
