# lm-eval's arc_easy, on a copy of its test set in the working directory.
# The records have the fields query, choices and gold.
task: local_arc_easy
dataset_path: json
dataset_kwargs: {data_files: {test: arc_easy_test.jsonl.gz}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{ query }}\nAnswer:"
doc_to_choice: choices
doc_to_target: gold
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: acc_norm, aggregation: mean, higher_is_better: true}
