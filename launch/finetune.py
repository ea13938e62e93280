"""deepspeed launch/finetune.py --task classify --load-pretrained runs/first --train-data train.tsv --save runs/task"""

import sys

from megatrain.commands.main import main

if __name__ == "__main__":
    sys.exit(main(["finetune", *sys.argv[1:]]))
