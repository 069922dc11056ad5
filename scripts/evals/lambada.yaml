# lm-eval's lambada_openai, on a copy of its test set in the working directory.
task: local_lambada
dataset_path: json
dataset_kwargs: {data_files: {test: lambada_openai_test.jsonl.gz}}
test_split: test
output_type: loglikelihood
doc_to_text: "{{ text.rpartition(' ')[0] }}"
doc_to_target: " {{ text.rpartition(' ')[2] }}"
metric_list:
  - {metric: perplexity, aggregation: perplexity, higher_is_better: false}
  - {metric: acc, aggregation: mean, higher_is_better: true}
