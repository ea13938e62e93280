"""deepspeed launch/pretrain.py --deepspeed_config ds_configs/zero2.json --data-path input.txt --save runs/first"""

import sys

from megatrain.commands.main import main

if __name__ == "__main__":
    sys.exit(main(["pretrain", *sys.argv[1:]]))
