// Sets up the page's three parts. The controls work while the library is still on its way.

import { setUpDrop } from "./drop.js";
import { setUpGradients } from "./gradients.js";
import { setUpPicture } from "./picture.js";
import { setUpReport } from "./report.js";

setUpReport();
setUpDrop(setUpPicture(), setUpGradients());
