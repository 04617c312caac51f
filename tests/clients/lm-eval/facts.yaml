# A small task for comparing the server's scores with transformers'. The answers are model-labelled.
task: facts
dataset_path: json
dataset_kwargs:
  data_files:
    test: tests/clients/lm-eval/facts.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: text
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
